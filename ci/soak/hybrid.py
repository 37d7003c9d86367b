"""The files of a tiny Qwen3.5 with an MTP head and a vision tower, but for its weights."""

import json
import shutil
from pathlib import Path

from paceline_bench.checkpoints.shapes import word_tokenizer

WORDS = 2040
CONTROL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
MARKUP_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PATCH_SIZE = 4
_HIDDEN_SIZE = 128

CONFIG = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "image_token_id": WORDS + CONTROL_TOKENS.index("<|image_pad|>"),
    # The heads have their published sizes, so that a GPU runs the kernels that real models run.
    "text_config": {
        "model_type": "qwen3_5_text",
        "vocab_size": 2112,  # padded, as published
        "hidden_size": _HIDDEN_SIZE,
        "intermediate_size": 256,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "mtp_num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 4096,
        "eos_token_id": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 1,
        "out_hidden_size": _HIDDEN_SIZE,
        "patch_size": PATCH_SIZE,
        "num_position_embeddings": 16,
    },
}


def write_sources(folder: Path) -> None:
    """Write all that the model's repository would have, but for its weights."""
    tokenizer = word_tokenizer(WORDS)
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens(MARKUP_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(Path(__file__).with_suffix(".jinja"), folder / "chat_template.jinja")
    pixels = {"shortest_edge": 16 * 16, "longest_edge": 96 * 96}
    files = {
        "config.json": CONFIG,
        "preprocessor_config.json": {"patch_size": PATCH_SIZE, "merge_size": 2, "size": pixels},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
