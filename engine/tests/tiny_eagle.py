"""A tiny EAGLE-3 head under the published names, and its maths in plain PyTorch."""

import torch
from plain_layers import Weights, block_config, block_shapes, tapped
from tiny_mtp import write_checkpoint

HIDDEN, VOCAB, DRAFT_VOCAB = 96, 24, 18


def random_eagle(hidden=HIDDEN, draft_vocab=DRAFT_VOCAB, **options):
    shapes = block_shapes("midlayer", hidden, 2 * hidden, qk_norm=options.get("model_type") == "qwen3")
    shapes |= {"fc": (hidden, 3 * hidden), "lm_head": (draft_vocab, hidden)}
    shapes |= dict.fromkeys(("norm", "midlayer.hidden_norm"), (hidden,))
    shapes |= {f"fc_norm.{index}": (hidden,) for index in range(3) if options.get("fc_norm")}
    return Weights.random(shapes | ({"input_norm": (3 * hidden,)} if options.get("norm_before_fc") else {}))


def save_eagle(folder, weights, speculators=False, **options):
    """Write the authors' and SpecForge's layout, or that of `speculators`."""
    (draft_vocab, hidden), model_type = weights["lm_head.weight"].shape, options.pop("model_type", "llama")
    layer = block_config(hidden) | dict(
        model_type=model_type, num_hidden_layers=1, vocab_size=len(weights["t2d"])
    )
    options["draft_vocab_size"] = draft_vocab
    if not speculators:
        return write_checkpoint(folder, layer | options, weights)
    config = dict(speculators_model_type="eagle3", transformer_layer_config=layer) | options
    return write_checkpoint(
        folder, config, {name.replace("midlayer", "layers.0"): weights[name] for name in weights}
    )


def write_head(folder, **options):
    weights = random_eagle(**options)
    weights.keep_tokens(torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values, VOCAB)
    return save_eagle(folder, weights, **options)


def eagle_features(weights, aux):
    if "input_norm.weight" in weights:
        aux = weights.norm(aux, "input_norm")
    if "fc_norm.0.weight" in weights:
        aux = torch.cat(
            [weights.norm(part, f"fc_norm.{index}") for index, part in enumerate(aux.chunk(3, -1))], -1
        )
    return weights.linear(aux, "fc")


def eagle_forward(weights, features, embedded, norm_before_residual=False, norm_output=False, **_):
    """Return each position's logits over the head's own tokens, and the features that it hands on."""
    normed = weights.norm(features, "midlayer.hidden_norm")
    both = torch.cat([weights.norm(embedded, "midlayer.input_layernorm"), normed], -1)
    causal = torch.ones(both.shape[1], both.shape[1], dtype=torch.bool).tril()
    x = weights.finish_block("midlayer", normed if norm_before_residual else features, both, both, causal)
    output = weights.norm(x, "norm")
    return weights.linear(output, "lm_head"), output if norm_output else x


def eagle_draft_logits(weights, target, layers, tokens, **options):
    """Yield the logits of each greedy draft after `tokens`, from the whole sequence each time."""
    features, next_ids = eagle_features(weights, tapped(target, [tokens[:-1]], layers)), list(tokens[1:])
    while True:
        embedded = target.model.embed_tokens(torch.tensor([next_ids]))
        logits, handed_on = eagle_forward(weights, features, embedded, **options)
        yield (last := weights.over_target_vocabulary(logits[0, -1]))
        features, next_ids = torch.cat([features, handed_on[:, -1:]], 1), [*next_ids, int(last.argmax())]
