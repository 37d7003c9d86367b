"""A tiny EAGLE-3 head."""

import json

import torch
from safetensors.torch import save_file

HIDDEN, VOCAB, DRAFT_VOCAB = 96, 24, 18


def write_head(folder, **config):
    """A random EAGLE-3 head, under the published names."""
    torch.manual_seed(1)
    matrices = {
        "fc": (HIDDEN, 3 * HIDDEN),
        "lm_head": (DRAFT_VOCAB, HIDDEN),
        **{
            f"midlayer.self_attn.{of}_proj": (size, 2 * HIDDEN) for of, size in dict(q=96, k=32, v=32).items()
        },
        "midlayer.self_attn.o_proj": (HIDDEN, HIDDEN),
        **{f"midlayer.mlp.{of}_proj": (64, HIDDEN) for of in ("gate", "up")},
        "midlayer.mlp.down_proj": (HIDDEN, 64),
    }
    norms = ["norm", *(f"midlayer.{of}norm" for of in ("hidden_", "input_layer", "post_attention_layer"))]
    tensors = {f"{name}.weight": torch.randn(shape) * 0.1 for name, shape in matrices.items()}
    tensors |= {f"{name}.weight": 1 + torch.randn(HIDDEN) * 0.2 for name in norms}
    kept = torch.randperm(VOCAB)[:DRAFT_VOCAB].sort().values
    tensors |= {"d2t": kept - torch.arange(DRAFT_VOCAB), "t2d": torch.isin(torch.arange(VOCAB), kept)}
    save_file(tensors, folder / "model.safetensors")
    sizes = dict(hidden_size=HIDDEN, intermediate_size=64, num_attention_heads=6, num_key_value_heads=2)
    sizes |= dict(num_hidden_layers=1, vocab_size=VOCAB, draft_vocab_size=DRAFT_VOCAB, rms_norm_eps=1e-5)
    (folder / "config.json").write_text(
        json.dumps(sizes | dict(model_type="llama", rope_theta=500.0) | config)
    )
    return str(folder)
