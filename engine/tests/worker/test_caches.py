"""The FP8 cache, and what is particular to DeepSeek's latent one and its checkpoints."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tiny_engines import TOLERANCE, prompts, start, worst_error
from tiny_models import greedy, reference_logprobs, run
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from paceline.config import ConfigError
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.cpu.paged import rope_and_cache_cpu

pytestmark = pytest.mark.slow
FP8 = torch.float8_e4m3fn


def read(folder):
    shards = map(load_file, Path(folder).glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def write(folder, original, tensors, **fields):
    folder.mkdir()
    config = json.loads(Path(original, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def typical_error(folder, attention, sent, replies):
    """The median, since a last bit may tip one number to the next FP8 level."""
    model, errors = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention), []
    for prompt, reply in zip(sent, replies, strict=True):
        expected = reference_logprobs(model, prompt + reply["tokens"])[len(prompt) - 1 :]
        for row, token, entry in zip(expected, reply["tokens"], reply["logprobs"], strict=False):
            errors.append(abs(row[token] - entry.logprob))
    return torch.stack(errors).median()


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.004, "v_proj.v_scale": 3.0}], ids=["plain", "scaled"])
def test_an_fp8_cache_matches_transformers_rounding_alike(tiny_model, tmp_path, scales):
    def rounded(x, scale):
        return (x / scale).clamp(-448, 448).to(FP8).float() * scale  # the keys' scale makes some saturate

    def attention(module, query, key, value, *args, **options):
        key, value = map(rounded, (key, value), scales.values() or (1, 1))
        return eager_attention_forward(module, query, key, value, *args, **options)

    AttentionInterface.register("rounding", attention)
    AttentionMaskInterface.register("rounding", eager_mask)
    original, sent = tiny_model("mistral"), prompts(1, 3, 5, 9, 14, 20, 40)
    stored = {
        f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer in range(3)
        for name, scale in scales.items()
    }
    folder = write(tmp_path / "model", original, read(original) | stored)
    replies = run(start(folder, kv_cache_dtype="fp8"), greedy(sent, 4, logprobs=0))
    assert typical_error(original, "rounding", sent, replies) < TOLERANCE
    assert typical_error(original, "eager", sent, replies) > 10 * TOLERANCE
    assert worst_error(original, sent, run(start(folder), greedy(sent, 4, logprobs=0))) < TOLERANCE


def test_a_scale_of_zero_is_refused(tiny_model, tmp_path):
    tensors = read(tiny_model()) | {"model.layers.1.self_attn.kv_scale": torch.zeros(1)}
    with pytest.raises(ConfigError, match=r"scales in model.layers.1.self_attn must be positive"):
        start(write(tmp_path / "model", tiny_model(), tensors), kv_cache_dtype="fp8")


def test_the_c_kernel_rounds_to_fp8_as_pytorch_does():
    levels = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties * 1.0001, ties * 0.9999, torch.tensor([470, 1e9, torch.inf])])
    values, zero = torch.cat([sizes, -sizes]), torch.zeros(1, dtype=torch.int32)
    cache, tokens = torch.zeros(1, 2, 1, 1, len(values), dtype=FP8), PagedTokens(zero, zero, zero[None])
    rope_and_cache_cpu(values.repeat(1, 3), cache, tokens, values[None], cache_scales=torch.ones(2))
    assert torch.equal(cache[0, 1, 0, 0].float(), values.clamp(-448, 448).to(FP8).float())


@pytest.mark.parametrize(
    ("family", "stored", "token_bytes"),
    [("llama", "auto", 2 * 32 * 2), ("llama", "fp8", 2 * 32), ("deepseek-v3", "auto", (40 + 8) * 2)],
)
def test_what_a_token_takes_in_each_layer(tiny_model, family, stored, token_bytes):
    memory = dict(num_gpu_blocks_override=None, kv_cache_memory_bytes=3 * token_bytes * (640 + 16))
    loop = start(tiny_model(family), dtype="bfloat16", kv_cache_dtype=stored, **memory)
    assert loop.info.kv_cache_tokens == 640
    (reply,) = run(loop, greedy(sent := prompts(30), 3, logprobs=0))
    assert typical_error(tiny_model(family), "eager", sent, [reply]) < 0.2


def test_deepseek_v3_as_it_is_published(tiny_model, tmp_path):
    """In blocks of FP8, of which the last is short, and with a layer for speculation after the last."""
    original, block = tiny_model("deepseek-v3"), 32
    stored, widened = read(original), read(original)
    for name in [name for name in stored if "proj" in name]:
        rows, columns = stored[name].shape
        blocks = F.pad(stored[name], (0, -columns % block, 0, -rows % block))
        scales = stored[f"{name}_scale_inv"] = F.max_pool2d(blocks.abs()[None], block)[0] / 448
        scales = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
        stored[name] = (stored[name] / scales).to(FP8)
        widened[name] = stored[name].float() * scales
    stored["model.layers.3.eh_proj.weight"] = torch.zeros(2, 2)
    fp8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[block, block])
    folder = write(tmp_path / "fp8", original, stored, quantization_config=fp8, num_nextn_predict_layers=1)
    replies = run(start(folder), greedy(sent := prompts(5, 40), 4, logprobs=0))
    error = typical_error(write(tmp_path / "widened", original, widened), "eager", sent, replies)
    assert error < (0.2 if torch.cuda.is_available() else TOLERANCE)  # a GPU may round the inputs too


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(kv_cache_dtype="fp8"), "FP8 kv_cache_dtype is not supported with the latent attention"),
        (dict(batch_invariant=True), "batch_invariant is not supported with the latent attention"),
        (dict(hf_overrides={"scoring_func": "softmax"}), "scoring_func softmax is not supported"),
    ],
)
def test_what_deepseek_cannot_do_is_refused(tiny_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny_model("deepseek-v3"), **settings)
