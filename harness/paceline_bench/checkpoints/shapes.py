"""The model configs that `random:SHAPE` names, and the tokenizer that goes with them."""

import itertools
import string
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paceline_bench.errors import BadInput

SPECIAL_TOKENS = ["<s>", "</s>"]
MIN_VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def _config(
    family: str, *, layers: int, hidden: int, heads: int, kv_heads: int, **more: Any
) -> dict[str, Any]:
    return {
        "architectures": [family.title().replace("_", "") + "ForCausalLM"],
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "hidden_act": "silu",
        "attention_bias": False,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | more


_LLAMA = {"rms_norm_eps": 1e-5, "rope_theta": 500_000.0}
_QWEN = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "vocab_size": 151_936}
_MOE = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES = {
    "tiny": _config(
        "llama",
        layers=2,
        hidden=128,
        heads=4,
        kv_heads=2,
        intermediate_size=256,
        vocab_size=2048,
        head_dim=32,
        **_LLAMA,
    ),
    "llama-8b": _config(
        "llama",
        layers=32,
        hidden=4096,
        heads=32,
        kv_heads=8,
        intermediate_size=14336,
        vocab_size=128_256,
        **_LLAMA,
    ),
    "qwen3-0.6b": _config(
        "qwen3",
        layers=28,
        hidden=1024,
        heads=16,
        kv_heads=8,
        intermediate_size=3072,
        tie_word_embeddings=True,
        **_QWEN,
    ),
    "qwen3-30b-a3b": _config(
        "qwen3_moe", layers=48, hidden=2048, heads=32, kv_heads=4, intermediate_size=6144, **_QWEN | _MOE
    ),
}


def random_adapter_names(count: int) -> list[str]:
    return [f"adapter-{number}" for number in range(count)]


def vocab_size(config: dict[str, Any]) -> int:
    size = (config.get("text_config") or {}).get("vocab_size", config.get("vocab_size"))
    if not isinstance(size, int) or size < MIN_VOCAB_SIZE:
        raise BadInput(
            f"random weights need a config with a vocab_size of {MIN_VOCAB_SIZE} or more, not {size}"
        )
    return size


def word_tokenizer(size: int) -> Tokenizer:
    """Build a byte-level BPE tokenizer of the words " a" to " zzzz", so nearly every id is visible text."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings = (
        letters for n in range(1, 5) for letters in itertools.product(string.ascii_lowercase, repeat=n)
    )
    words = ["Ġ" + "".join(letters) for letters in itertools.islice(spellings, size - len(tokens))]
    ids = {token: id_ for id_, token in enumerate(tokens + words)}
    tokenizer = Tokenizer(models.BPE(ids, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer
