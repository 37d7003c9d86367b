"""Trains a tiny Qwen3.5 with its MTP head, and EAGLE-3 and DFlash heads for it, without the engine's code.

The task is that of `tiny_hybrids.counted`: a prompt's first token is a key, which sets the step that its
digits then count by. A head never sees that token, and it is trained on random digits, which do not show the
step. So it can draft well only from the model's hidden states.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from plain_layers import tapped
from tiny_dflash import dflash_logits, random_dflash, save_dflash
from tiny_eagle import eagle_features, eagle_forward, random_eagle, save_eagle
from tiny_hybrids import DIGITS, FULL, HYBRIDS, LINEAR, STEPS
from tiny_mtp import qwen_mtp, read_tensors, write_checkpoint

HIDDEN, VOCAB, LENGTH, NUM_DRAFTS = 48, 16, 20, 3
EAGLE_TAPS, DFLASH_TAPS = [0, 1, 2], [0, 2]  # the blocks whose outputs each head reads
EAGLE_OPTIONS = dict(fc_norm=True, norm_output=True)


def examples(count):
    """Return keys followed by random digits, and the step of each row."""
    keys = torch.arange(count)[:, None] % len(STEPS)
    return torch.cat([DIGITS + keys, torch.randint(DIGITS, (count, LENGTH - 1))], 1), torch.tensor(
        [*STEPS.values()]
    )[keys]


def loss_of(logits, labels):
    return F.cross_entropy(logits.mT, labels % DIGITS)


def train(parameters, loss, num_steps, rate):
    optimizer = torch.optim.Adam([each.requires_grad_() for each in parameters], lr=rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, num_steps)
    for _ in range(num_steps):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def unrolled_loss(head, features, tokens, steps):
    """Run an autoregressive head twice: on the model's features, and then on those that it hands on."""
    total = 0
    for depth in (1, 2):
        logits, features = head(features[:, :-1], tokens[:, depth:])
        total += loss_of(logits, tokens[:, depth:] + steps)
    return total


def train_model_with_mtp(folder):
    """Return the checkpoint's folder and the model."""
    torch.manual_seed(0)
    types = [LINEAR, FULL, FULL, FULL, FULL]
    sizes = dict(vocab_size=VOCAB, hidden_size=HIDDEN, intermediate_size=64, initializer_range=0.1)
    sizes |= dict(num_hidden_layers=len(types), layer_types=types)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.Qwen3_5TextConfig(**HYBRIDS["qwen3.5"][1] | sizes)
    )
    layers = model.model.layers
    layers[0].linear_attn.A_log.data.fill_(-8)  # a state that lasts
    # Each block's output is larger than its input, as in large models, so that neighbouring layers differ.
    for index, layer in enumerate(layers[:-1]):
        layer.mlp.down_proj.weight.data *= 2 * 5**index
    mtp_layer, model.model.layers = layers[-1], layers[:-1]
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    weights = {f"mtp.{name}.weight": torch.zeros(HIDDEN) for name in norms}
    weights["mtp.fc.weight"] = torch.randn(HIDDEN, 2 * HIDDEN) * 0.1

    def head(hidden, next_ids):
        output = qwen_mtp(model, mtp_layer, weights, hidden, next_ids)
        return model.lm_head(output), output

    def model_loss():
        tokens, steps = examples(8)
        logits = model(tokens, use_cache=False).logits[:, 1:]
        # Ranking the keys too, below the digits, keeps the key in the last hidden state.
        key_loss = loss_of(logits[..., DIGITS:], tokens[:, :1].expand(-1, LENGTH - 1))
        return loss_of(logits, tokens[:, 1:] + steps) + key_loss

    def head_loss():
        tokens, steps, aux = draw()
        # The layer before the last shows the key too, and a head might read it there by luck. So in a quarter
        # of the rows it gets that layer, and learns to take the key for another.
        last, before = aux.chunk(2, -1)
        is_wrong = torch.arange(len(tokens))[:, None] % 4 == 0
        return unrolled_loss(
            head, torch.where(is_wrong[..., None], before, last), tokens, steps + 2 * is_wrong
        )

    train(list(model.parameters()), model_loss, 90, 0.01)
    model.requires_grad_(False).save_pretrained(folder)
    draw = batches(model, [-2, -3])  # transformers' last hidden state is after the final norm
    train([*mtp_layer.parameters(), *weights.values()], head_loss, 150, 0.01)
    config = json.loads(Path(folder, "config.json").read_text())
    config |= dict(num_hidden_layers=len(types) - 1, layer_types=types[:-1], mtp_num_hidden_layers=1)
    weights |= {f"mtp.layers.0.{name}": each for name, each in mtp_layer.state_dict().items()}
    return write_checkpoint(folder, config, read_tensors(folder) | weights), model


def batches(model, taps):
    """Return a function that draws tokens, their steps and the model's hidden states, from a fixed set."""
    tokens, steps = examples(256)
    aux = tapped(model, tokens, [tap + 1 for tap in taps])
    return lambda: (
        each[rows] for rows in [torch.randint(len(tokens), (16,))] for each in (tokens, steps, aux)
    )


def train_eagle(model):
    weights, draw = random_eagle(HIDDEN, DIGITS, **EAGLE_OPTIONS), batches(model, EAGLE_TAPS)

    def head(features, next_ids):
        return eagle_forward(weights, features, model.model.embed_tokens(next_ids), **EAGLE_OPTIONS)

    def loss():
        tokens, steps, aux = draw()
        return unrolled_loss(head, eagle_features(weights, aux), tokens, steps)

    train(list(weights.values()), loss, 120, 0.01)
    weights.keep_tokens(torch.arange(DIGITS), VOCAB)
    return weights


def train_dflash(model):
    weights, draw = random_dflash(HIDDEN, len(DFLASH_TAPS)), batches(model, DFLASH_TAPS)

    def loss():
        (tokens, steps, aux), length = draw(), int(torch.randint(4, LENGTH, ()))
        logits = dflash_logits(weights, model, aux[:, :length], tokens[:, length], NUM_DRAFTS)
        return loss_of(logits, tokens[:, length, None] + steps * torch.arange(1, NUM_DRAFTS + 1))

    train(list(weights.values()), loss, 250, 0.005)
    return weights


def save_head(folder, method, weights, shift=0):
    """With a `shift`, the config names layers that are so many off those that the head was trained on."""
    if method == "dflash":
        return save_dflash(folder, weights, [tap + shift for tap in DFLASH_TAPS])
    taps = dict(eagle_aux_hidden_state_layer_ids=[tap + shift for tap in EAGLE_TAPS])
    return save_eagle(folder, weights, eagle_config=taps, **EAGLE_OPTIONS)
