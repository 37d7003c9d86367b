"""GGUF files: their header, tokenizer and end tokens. test_quantization_formats.py checks their weights."""

import struct

import pytest
from tiny_checkpoints import QUANTIZED, config_of, copy_of_quantized
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from paceline import LLM, SamplingParams
from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.weights.gguf.header import MAX_HEADER_BYTES, Header
from paceline.weights.gguf.tokenizer import write_assets


def with_setting(data, key, kind, value):
    """It comes first, beside a filler that keeps the tensors aligned."""

    def entry(key, kind, value):
        return struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", kind) + value

    added = entry(key, kind, value)
    added += entry("x" * (-(len(added) + 13) % 32), 0, b"\0")
    return data[:16] + struct.pack("<Q", struct.unpack("<Q", data[16:24])[0] + 2) + added + data[24:]


def retyped(data):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:at] + bytes([11]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "model.gguf: it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "model.gguf: it is a Git LFS pointer"),
        (lambda data: data[:500], "model.gguf: its header is truncated"),
        (lambda data: data[:-100], "model.gguf is truncated: it ends before the end of blk.0"),
        (lambda data: data[4:], "model.gguf: it is not a little-endian GGUF file"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "truncated or damaged"),
        (lambda data: data[:24] + (1 << 40).to_bytes(8, "little") + data[32:], "truncated or damaged"),
        (lambda data: with_setting(data, "llama.pooling_type", 4, b"\3\0\0\0"), "a model that pools"),
        (lambda data: data.replace(b"llama", b"mamba"), "holds a mamba model"),
        (
            lambda data: data.replace(b"llama.block_count", b"llama.block_cOunt"),
            "no setting llama.block_count",
        ),
        (lambda data: data.replace(b"attn_v.weight", b"attn_x.weight"), "no tensor .*v_proj.weight"),
        (
            lambda data: data.replace(b"rope_freqs.", b"rope_other."),
            "does not account for, such as rope_other",
        ),
        (retyped, "token_embd.weight in .* has the type Q3_K"),
    ],
)
def test_a_damaged_gguf_file_is_named(tmp_path, damage, message):
    path = copy_of_quantized("gguf-llama", tmp_path) / "model.gguf"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        start_engine(config_of(path.parent))


def test_a_gguf_header_past_its_limit_is_refused(tmp_path):
    path = copy_of_quantized("gguf-llama", tmp_path) / "model.gguf"
    path.write_bytes(
        with_setting(path.read_bytes(), "x", 8, struct.pack("<Q", MAX_HEADER_BYTES) + bytes(MAX_HEADER_BYTES))
    )
    with pytest.raises(ConfigError, match="over 64 MiB"):
        Header(path)


def test_a_gguf_tokenizer_adds_the_end_that_the_file_asks_for(tmp_path):
    path = copy_of_quantized("gguf-llama", tmp_path) / "model.gguf"
    data = path.read_bytes().replace(b"add_eos_token", b"add_xxx_token")
    ids = []
    for content in (data, with_setting(data, "tokenizer.ggml.add_eos_token", 7, b"\1")):
        path.write_bytes(content)
        write_assets(path, path.parent)
        ids.append(Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode("a b").ids)
    assert ids[1] == [*ids[0], Header(path).settings["tokenizer.ggml.eos_token_id"]]


def test_the_gguf_fixtures_hold_every_type():
    found = {entry.type for path in QUANTIZED.glob("*/*.gguf") for entry in Header(path).tensors.values()}
    assert found == {"F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}


@pytest.mark.slow
def test_a_gguf_file_brings_its_tokenizer_and_template():
    llm = LLM(model=str(QUANTIZED / "gguf-llama/model.gguf"), num_gpu_blocks_override=16, max_num_seqs=2)
    (reply,) = llm.chat([{"role": "user", "content": "Is 42 é?"}], SamplingParams(max_tokens=1))
    assert (
        llm.get_tokenizer()
        .decode(reply.prompt_token_ids)
        .endswith("user\nIs 42 é?<|im_end|>\n<|im_start|>assistant\n")
    )
    assert reply.prompt_token_ids[0] == 1


def test_the_engine_reports_the_checkpoints_method():
    config = EngineConfig(
        model=str(QUANTIZED / "gguf-llama/model.gguf"), num_gpu_blocks_override=16, max_num_seqs=2
    )
    assert start_engine(config).info.quantization == "gguf"


def with_tokens(data, texts):
    """Rename the vocabulary's last tokens. A filler setting keeps the tensors aligned."""
    tokens = Header(QUANTIZED / "gguf-llama/model.gguf").settings["tokenizer.ggml.tokens"]

    def packed(strings):
        return b"".join(struct.pack("<Q", len(text.encode())) + text.encode() for text in strings)

    old, new = packed(tokens[-len(texts) :]), packed(texts)
    name = b"x" * (-(len(new) - len(old) + 13) % 32)
    filler = struct.pack("<Q", len(name)) + name + struct.pack("<IB", 0, 0)
    count = struct.pack("<Q", struct.unpack("<Q", data[16:24])[0] + 1)
    return data[:16] + count + filler + data[24:].replace(old, new, 1)


LLAMA_3_1 = {"<|end_of_text|>": True, "<|eom_id|>": True, "<|eot_id|>": True, "<|python_tag|>": False}
QWEN_CODER = {"<|fim_pad|>": True, "<|repo_name|>": True, "<|file_sep|>": True, "<|fim_prefix|>": False}
PHI = {"<|end|>": True, "<|assistant|>": False}
HARMONY = {"<|end|>": False, "<|return|>": True, "<|call|>": True}


@pytest.mark.parametrize(
    "ends", [LLAMA_3_1, QWEN_CODER, PHI, HARMONY], ids=["llama-3.1", "qwen-coder", "phi", "harmony"]
)
def test_generation_ends_at_the_tokens_that_llama_cpp_knows_by_their_text(tmp_path, ends):
    """The header names none of them."""
    path = copy_of_quantized("gguf-llama", tmp_path) / "model.gguf"
    write_assets(path, path.parent)  # the original tokenizer, since renaming tokens breaks the merges
    path.write_bytes(with_tokens(path.read_bytes(), list(ends)))
    llm = LLM(model=str(path), tokenizer=str(path.parent), num_gpu_blocks_override=16, max_num_seqs=2)
    tokens, stopped = Header(path).settings["tokenizer.ggml.tokens"], {}
    for text in ends:
        forced = SamplingParams(max_tokens=2, allowed_token_ids=[tokens.index(text)])
        stopped[text] = llm.generate("a", forced)[0].outputs[0].finish_reason == "stop"
    assert stopped == ends


def test_a_template_for_tools_is_kept_beside_the_default_one(tmp_path):
    path = copy_of_quantized("gguf-llama", tmp_path) / "model.gguf"
    text = struct.pack("<Q", 11) + b"{{ tools }}"
    path.write_bytes(with_setting(path.read_bytes(), "tokenizer.chat_template.tool_use", 8, text))
    write_assets(path, tmp_path)
    default = Header(path).settings["tokenizer.chat_template"]
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == {
        "default": default,
        "tool_use": "{{ tools }}",
    }
