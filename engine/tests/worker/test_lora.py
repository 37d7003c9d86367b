"""Adapters against PEFT, and against weights that have them merged in. With a GPU, these run on it."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tiny_adapters import EVERY, write_adapter
from tiny_models import greedy, reference_logprobs, run
from transformers import AutoModelForCausalLM

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import read_model_config
from paceline.weights.peft import SETTINGS, TENSORS, read_adapter
from paceline.weights.source import Source

TOLERANCE = 3e-4
CRAMPED = dict(max_loras=2, max_num_batched_tokens=16, queue_depth=2, num_gpu_blocks_override=10)
NGRAM = dict(method="ngram", num_speculative_tokens=3, adaptive=False)
PROMPT = random.Random(0).choices(range(32), k=64)
THREE = {
    "rslora": dict(r=16, lora_alpha=32, use_rslora=True, target_modules=["q_proj", "v_proj"]),
    "patterns": dict(
        r=4,
        lora_alpha=4,
        target_modules="all-linear",
        rank_pattern={"k_proj": 24, "layers.1.mlp.gate_proj": 1},
        alpha_pattern={r"layers\.[02]\.mlp\.up_proj": 20},
    ),
    "some-layers": dict(r=7, target_modules=["up_proj", "down_proj", "o_proj"], layers_to_transform=[0, 2]),
}


def start(folder, adapters=(), **settings):
    sizes = dict(block_size=16, max_num_seqs=8, max_num_batched_tokens=128, num_gpu_blocks_override=256)
    lora = dict(enable_lora=True, max_loras=3, max_lora_rank=24)
    modules = [f"{index}={path}" for index, path in enumerate(adapters)]
    defaults = dict(model=str(folder), dtype="float32", lora_modules=modules, **sizes, **lora)
    return start_engine(EngineConfig(**defaults | settings))


def ask(loop, prompts, max_tokens=20):
    """The prompts go to the base model and to each adapter in turn."""
    keys = ["", *(key for key, _ in loop.info.adapters.values())]
    requests = greedy(prompts, max_tokens, logprobs=0)
    return run(loop, [replace(each, adapter=keys[each.id % len(keys)]) for each in requests])


def error(model, prompt, reply):
    expected = reference_logprobs(model, prompt + reply["tokens"])[len(prompt) - 1 : -1]
    actual = torch.tensor([entry.logprob for entry in reply["logprobs"]])
    chosen = expected[range(len(actual)), reply["tokens"]]
    return max((chosen - actual).abs().max(), (expected.max(1).values - actual).abs().max())


def check(loop, models, tolerance=TOLERANCE):
    """One prompt for all, so that a shared prefix would show, and then prompts of other lengths."""
    prompts = [PROMPT] * len(models) + [PROMPT[: -2 - 9 * index : -1] for index in range(len(models))]
    replies = ask(loop, prompts)
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        assert error(models[index % len(models)], prompt, reply) < tolerance
        assert reply["started"].cached_tokens == 0
    assert error(models[0], PROMPT, replies[1]) > max(2 * tolerance, 0.05)  # the adapter matters
    return replies


def by_peft(folder, base, **settings):
    """Has PEFT write an adapter, and returns the model that PEFT reads back."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, 0, 0.05)
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder).eval()


@pytest.fixture(scope="module")
def three(tiny_model, tmp_path_factory):
    """Maps who writes them to three adapters' folders, and the base model followed by theirs."""

    @cache
    def write(writer):
        base, folders = tiny_model(), [tmp_path_factory.mktemp(name) for name in THREE]
        plain = AutoModelForCausalLM.from_pretrained(base)
        if writer == "peft":
            models = [by_peft(at, base, **how) for at, how in zip(folders, THREE.values(), strict=True)]
        else:
            kinds = (16, EVERY), (3, ("k_proj", "up_proj"), 1, torch.bfloat16), (24, EVERY[2:], 2, torch.half)
            models = [write_adapter(at, plain, *how) for at, how in zip(folders, kinds, strict=True)]
        return folders, [plain, *models]

    return write


@pytest.mark.slow
@pytest.mark.parametrize("writer", ["merged", "peft"])
def test_three_adapters_and_the_base_share_a_batch_and_no_prefix(tiny_model, three, writer):
    folders, models = three(writer)
    loop = start(tiny_model(), folders)
    replies = check(loop, models)
    assert loop.stats().steps < 26  # they did run together
    again = ask(loop, [PROMPT] * 4)
    assert [reply["tokens"] for reply in again] == [reply["tokens"] for reply in replies[:4]]
    assert [reply["started"].cached_tokens for reply in again] == [48] * 4
    assert ask(loop, [PROMPT])[0]["tokens"] == replies[0]["tokens"]  # a step with no adapter


@pytest.mark.parametrize("writer", ["merged", "peft"])
@pytest.mark.slow
def test_with_fewer_slots_than_adapters_and_preemption(tiny_model, three, writer):
    folders, models = three(writer)
    loop = start(tiny_model(), folders, **CRAMPED)
    check(loop, models)
    assert loop.stats().preemptions > 0


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_are_checked_by_the_adapted_model(tiny_model, three, drafter):
    folders, models = three("merged")
    how = NGRAM if drafter == "ngram" else NGRAM | dict(method="draft_model", model=tiny_model())
    loop = start(tiny_model(), folders, max_loras=2, speculative_config=how)
    check(loop, models)
    assert loop.stats().draft_tokens > 0


@pytest.mark.slow
@pytest.mark.gpu
def test_in_sixteen_bits(tiny_model, three):
    folders, models = three("merged")
    check(start(tiny_model(), folders, dtype="float16"), models, tolerance=0.03)


@pytest.mark.slow
@pytest.mark.gpu
def test_batch_invariance_covers_adapters(tiny_model, three):
    folders, _ = three("merged")
    loop = start(tiny_model(), folders, batch_invariant=True, enable_prefix_caching=False)
    together = ask(loop, [PROMPT, PROMPT[:9], PROMPT[:30], PROMPT, PROMPT[:5], PROMPT], 6)
    assert ask(loop, [PROMPT], 6)[0]["logprobs"] == together[0]["logprobs"]
    assert ask(loop, [[1], PROMPT[:9]], 6)[1]["logprobs"] == together[1]["logprobs"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "family, targets",
    [
        ("phi4-mini", "all-linear"),
        ("gpt2", "all-linear"),
        ("gemma3", "all-linear"),
        ("qwen3-moe", EVERY[:4]),
        ("deepseek-v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
    ],
)
def test_other_families(tiny_model, tmp_path, family, targets):
    base = tiny_model(family)
    adapted = by_peft(tmp_path, base, r=8, lora_alpha=16, target_modules=targets)
    check(start(base, [tmp_path]), [AutoModelForCausalLM.from_pretrained(base), adapted])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["compressed-act-order", "compressed-mixed", "fp8-tensor", "gguf-llama"])
def test_on_a_quantised_base(tmp_path, name):
    """The reference has the restored weights, which test_formats.py checks."""
    folder = Path(__file__).parents[1] / "quantized" / name
    config = EngineConfig(model=str(next(folder.glob("*.gguf"), folder)))
    source = Source(open_checkpoint(config), config, torch.device("cpu"), torch.float32)
    model = AutoModelForCausalLM.from_config(read_model_config(config), dtype=torch.float32).eval()
    for key, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data = source.dequantized(key.removesuffix(".weight"), *weight.shape)
        else:
            weight.data = source.tensor(key, *weight.shape)
    source.checkpoint.wait()
    std = 0.08 if "fp8" in name else 0.05  # to stand out from the rounding of its inputs on a GPU
    merged = write_adapter(tmp_path, model, 16, (*EVERY, "qkv_proj", "gate_up_proj"), std=std)
    dtype = "float16" if torch.cuda.is_available() else "float32"
    tolerance = 3e-3 if dtype == "float32" else 0.25 if "fp8" in name else 0.03
    check(start(config.model, [tmp_path], dtype=dtype), [model, merged], tolerance)


def change_settings(**changes):
    def change(folder):
        (folder / SETTINGS).write_text(json.dumps(json.loads((folder / SETTINGS).read_text()) | changes))

    return change


def change_tensors(**changes):
    """Each names a factor in the first layer's MLP, or a whole tensor. None removes it."""

    def change(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / TENSORS).items()}
        for name, tensor in changes.items():
            layer = "" if "lm_head" in name else "model.layers.0.mlp."
            tensors[f"base_model.model.{layer}{name.replace('__', '.')}"] = tensor
        save_file({name: each for name, each in tensors.items() if each is not None}, folder / TENSORS)

    return change


@pytest.fixture(scope="module")
def info(tiny_model):
    return start(tiny_model(), enforce_eager=True).info


@pytest.mark.parametrize(
    "damage, reason",
    [
        (change_settings(use_dora=True), "sets use_dora"),
        (change_settings(modules_to_save=["lm_head"]), "sets modules_to_save"),
        (change_settings(target_parameters=["experts.down_proj"]), "sets target_parameters"),
        (change_settings(invented_later=3), "sets invented_later"),
        (change_settings(bias="all"), r"'all'.*\$\.bias"),
        (change_settings(init_lora_weights="pissa"), "pissa.*init_lora_weights"),
        (change_settings(peft_type="IA3"), "IA3.*peft_type"),
        (change_settings(task_type="SEQ_CLS"), "SEQ_CLS.*task_type"),
        (change_settings(r=0), r"\$\.r"),
        (change_settings(r=32), "rank 32, and max_lora_rank is 24"),
        (change_settings(rank_pattern={"q_proj": 64}), "rank 64"),
        (change_settings(r=8), r"shape \[16, 96\], but .* \[8, 96\]"),
        (change_settings(alpha_pattern={"(": 1}), "unterminated"),
        (change_settings(lora_alpha=1e300), "not finite"),
        (change_settings(target_modules=["q_proj"]), "down_proj.lora_A.weight, which .* does not target"),
        (change_tensors(up_proj__lora_B__weight=None), "lacks .*up_proj.lora_B"),
        (change_tensors(up_proj__lora_A__weight=None, up_proj__lora_B__weight=None), "lacks .*up_proj"),
        (change_tensors(up_proj__lora_B__weight=torch.ones(128, 16)), r"\[128, 16\], but .* \[160, 16\]"),
        (change_tensors(up_proj__lora_B__weight=torch.full((160, 16), torch.nan)), "not finite"),
        (change_tensors(up_proj__lora_B__weight=torch.ones(160, 16).int()), "holds I32"),
        (change_tensors(up_proj__lora_B__bias=torch.ones(160)), "lora_B.bias is not"),
        (change_tensors(experts__0__up_proj__lora_A__weight=torch.ones(16, 96)), "experts.0.up_proj"),
        (change_tensors(lm_head__lora_A__weight=torch.ones(16, 96)), "lm_head.lora_A.weight is not"),
        (lambda folder: save_file({}, folder / TENSORS), "no tensors"),
        (lambda folder: (folder / TENSORS).write_bytes((folder / TENSORS).read_bytes()[:-9]), "damaged"),
        (lambda folder: torch.save({}, folder / TENSORS), "damaged"),
        (lambda folder: (folder / TENSORS).rename(folder / "adapter_model.bin"), f"no {TENSORS}"),
        (lambda folder: (folder / SETTINGS).write_text("{"), f"{SETTINGS}: it is not valid JSON"),
        (shutil.rmtree, "neither a folder"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_reason(three, info, tmp_path, damage, reason):
    folder = shutil.copytree(three("merged")[0][0], tmp_path / "adapter")
    damage(folder)
    with pytest.raises(ConfigError, match=f"{folder}.*{reason}"):
        read_adapter(str(folder), info, 24)


def test_the_key_covers_the_weights_and_their_scale_and_not_the_path(three, info, tmp_path):
    original = three("merged")[0][0]
    folder, keys = shutil.copytree(original, tmp_path / "copy"), []
    zeros = change_tensors(up_proj__lora_B__weight=torch.zeros(160, 16))
    for change in (change_settings(lora_dropout=0.1), change_settings(use_rslora=True), zeros):
        change(folder)
        keys.append(read_adapter(str(folder), info, 24).key)
    assert keys[0] == read_adapter(str(original), info, 24).key and len(set(keys)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings, reason",
    [
        (dict(lora_modules=["nameless"]), "NAME=PATH or JSON"),
        (dict(lora_modules=['{"name": "a", "path": "{}", "rank": 3}']), "unknown field `rank`"),
        (dict(lora_modules=["a={}", '{"name": "a", "path": "{}"}']), "names a twice"),
        (dict(lora_modules=["a={}", "b={}"], max_loras=1, max_cpu_loras=1), "max_cpu_loras is 1"),
        (dict(model_impl="transformers"), "enable_lora is not supported"),
        (dict(convert="embed"), "needs a model that generates"),
    ],
)
def test_bad_settings_are_refused(tiny_model, three, settings, reason):
    modules = [each.replace("{}", str(three("merged")[0][0])) for each in settings.get("lora_modules", [])]
    with pytest.raises(ConfigError, match=reason):
        start(tiny_model(), enforce_eager=True, **settings | dict(lora_modules=modules))
