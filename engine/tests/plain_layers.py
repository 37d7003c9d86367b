"""A decoder block in plain PyTorch, over a dict of tensors under their published names, for draft heads."""

import torch
import torch.nn.functional as F

HEAD_SIZE, NUM_HEADS, NUM_KV_HEADS, MLP_SIZE, EPS, THETA = 16, 6, 2, 64, 1e-5, 500.0


def block_config(hidden):
    heads = dict(num_attention_heads=NUM_HEADS, num_key_value_heads=NUM_KV_HEADS, head_dim=HEAD_SIZE)
    return heads | dict(hidden_size=hidden, intermediate_size=MLP_SIZE, rms_norm_eps=EPS, rope_theta=THETA)


def block_shapes(prefix, hidden, attention_input, qk_norm):
    shapes = {
        "self_attn.q_proj": (NUM_HEADS * HEAD_SIZE, attention_input),
        **{f"self_attn.{of}_proj": (NUM_KV_HEADS * HEAD_SIZE, attention_input) for of in "kv"},
        **{f"self_attn.{of}_norm": (HEAD_SIZE,) for of in "qk" if qk_norm},
        "self_attn.o_proj": (hidden, NUM_HEADS * HEAD_SIZE),
        **{f"mlp.{of}_proj": (MLP_SIZE, hidden) for of in ("gate", "up")},
        "mlp.down_proj": (hidden, MLP_SIZE),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
    }
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


class Weights(dict):
    @classmethod
    def random(cls, shapes):
        torch.manual_seed(1)
        return cls(
            (f"{name}.weight", torch.randn(shape) * 0.1 if len(shape) == 2 else 1 + torch.randn(shape) * 0.2)
            for name, shape in shapes.items()
        )

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self[f"{name}.weight"], EPS)

    def linear(self, x, name):
        return x @ self[f"{name}.weight"].T

    def finish_block(self, block, residual, query_input, key_input, visible):
        """Attend, and add the attention's and the MLP's output. The queries are at the last positions."""
        length = key_input.shape[1]
        queries = _rotate(self._heads(query_input, block, "q"), length)
        keys, values = _rotate(self._heads(key_input, block, "k"), length), self._heads(key_input, block, "v")
        attended = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        x = residual + self.linear(attended.transpose(1, 2).flatten(2), f"{block}.self_attn.o_proj")
        inner = self.norm(x, f"{block}.post_attention_layernorm")
        gate, up = (self.linear(inner, f"{block}.mlp.{of}_proj") for of in ("gate", "up"))
        return x + self.linear(F.silu(gate) * up, f"{block}.mlp.down_proj")

    def over_target_vocabulary(self, logits):
        """Spread the logits of a head with fewer tokens over all of them."""
        if "t2d" not in self:
            return logits
        return logits.new_full((*logits.shape[:-1], len(self["t2d"])), -torch.inf).masked_scatter(
            self["t2d"], logits
        )

    def keep_tokens(self, kept, vocab_size):
        self["d2t"], self["t2d"] = kept - torch.arange(len(kept)), torch.isin(torch.arange(vocab_size), kept)

    def _heads(self, x, block, of):
        x = self.linear(x, f"{block}.self_attn.{of}_proj").unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
        norm = f"{block}.self_attn.{of}_norm"
        return self.norm(x, norm) if f"{norm}.weight" in self else x


def _rotate(x, end):
    half = HEAD_SIZE // 2
    angles = torch.arange(end - x.shape[2], end)[:, None] * THETA ** -(torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def tapped(target, tokens, layers):
    """The inputs of the target's blocks `layers`, side by side."""
    states = target.model(torch.as_tensor(tokens), output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([states[layer] for layer in layers], -1)
