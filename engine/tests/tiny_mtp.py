"""Tiny checkpoints with an MTP head in its published layout, and its logits by transformers' layers."""

import json
import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_hybrids import FULL, HYBRIDS, write_hybrid
from tiny_models import write_tiny_model


def read_tensors(folder):
    return {
        name: each for path in Path(folder).glob("*.safetensors") for name, each in load_file(path).items()
    }


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: each.detach().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def write_with_mtp(folder, family, **changes):
    """Write a model with a layer more into `folder / "longer"`. In `folder / "model"` that is the head's."""
    is_qwen = family in HYBRIDS
    if is_qwen:
        types = [*HYBRIDS[family][1]["layer_types"], FULL]
        longer = write_hybrid(folder / "longer", family, num_hidden_layers=5, layer_types=types, **changes)
    else:
        longer = write_tiny_model(folder / "longer", family, num_hidden_layers=4, **changes)
    config, tensors = json.loads(Path(longer, "config.json").read_text()), read_tensors(longer)
    config["num_hidden_layers"] = last = config["num_hidden_layers"] - 1
    config |= {name: value[:last] for name, value in config.items() if name.endswith("layer_types") and value}
    hidden, generator = config["hidden_size"], torch.Generator().manual_seed(2)

    def draw(*shape):
        return torch.randn(shape, generator=generator) * 0.2

    if is_qwen:
        layer = re.compile(rf"model\.(language_model\.)?layers\.{last}\.")
        tensors = {layer.sub("mtp.layers.0.", name): each for name, each in tensors.items()}
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{name}.weight"] = draw(hidden)
        tensors["mtp.fc.weight"] = draw(hidden, 2 * hidden)
        config["mtp_num_hidden_layers"] = 1
    else:
        own = {f"{name}.weight": 1 + draw(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
        own["eh_proj.weight"] = draw(hidden, 2 * hidden)
        own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        own["shared_head.head.weight"] = tensors["lm_head.weight"]
        tensors |= {f"model.layers.{last}.{name}": each for name, each in own.items()}
        config["num_nextn_predict_layers"] = 1
    return write_checkpoint(folder / "model", config, tensors)


def qwen_mtp(target, layer, weights, hidden, next_ids):
    """Qwen's head, wired as in vLLM's qwen3_5_mtp.py. `hidden` and the result are after a final norm."""

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + weights[f"mtp.{name}.weight"], 1e-6)

    embedded = norm(target.model.embed_tokens(next_ids), "pre_fc_norm_embedding")
    x = torch.cat([embedded, norm(hidden, "pre_fc_norm_hidden")], -1) @ weights["mtp.fc.weight"].T
    positions = torch.arange(x.shape[1])[None]
    if "mrope_section" in target.config.rope_parameters:
        positions = positions.expand(3, 1, -1)
    causal = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
    x = layer(x, position_embeddings=target.model.rotary_emb(x, positions), attention_mask=causal)
    return norm(x, "norm")


def load_reference_mtp(folder):
    """Return the target, and its head as a function of hidden states and the ids after them."""
    target = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if target.config.model_type.startswith("qwen"):
        layer = transformers.AutoModelForCausalLM.from_pretrained(
            Path(folder).with_name("longer")
        ).model.layers[-1]
        weights = read_tensors(folder)
        return target, lambda hidden, next_ids: qwen_mtp(target, layer, weights, hidden, next_ids)
    from transformers.modeling_layers import MtpModel

    # transformers names the head's layer by its number in the published model.
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}\..*"]
    head = MtpModel.from_pretrained(target)

    def forward(hidden, next_ids):
        positions = torch.arange(1, 1 + next_ids.shape[1])[None]
        return head.forward_layer(0, hidden, positions, None, input_ids=next_ids)

    return target, forward


def mtp_draft_logits(target, head, tokens):
    """Yield the logits of each greedy draft after `tokens`, from the whole sequence each time."""
    hidden, next_ids = target.model(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens[1:])
    while True:
        last = head(hidden, torch.tensor([next_ids]))[:, -1:]
        yield (logits := target.lm_head(last)[0, 0])
        hidden, next_ids = torch.cat([hidden, last], 1), [*next_ids, int(logits.argmax())]
