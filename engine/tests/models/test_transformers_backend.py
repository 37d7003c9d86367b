"""Models that run on code which is not ours: transformers', or a checkpoint's own."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_checkpoints import QUANTIZED, quantized_errors
from tiny_engines import TOLERANCE, prompts, start, worst_error
from tiny_models import LONG_ROPE, NO_SPECIAL_IDS, greedy, reference_logprobs, run, write_tiny_model

from paceline.config import ConfigError, EngineConfig
from paceline.models.transformers_backend import recognition
from paceline.models.transformers_backend.probe import probe_model

pytestmark = pytest.mark.slow
PHI_MOE = dict(short_mscale=1.0, long_mscale=1.2, original_max_position_embeddings=8)
SENT = prompts(1, 50, 21)


def error_of(folder, reference=None, **settings):
    replies = run(start(folder, max_num_batched_tokens=32, **settings), greedy(SENT, 4, logprobs=0))
    return worst_error(reference or folder, SENT, replies)


def renamed(original, folder, **fields):
    shutil.copytree(original, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return str(folder)


@pytest.mark.parametrize(
    "family",
    [
        "gemma2",  # windows on some layers, soft caps, a scale of its own and a tied head
        "gpt-oss",  # sinks
        "mixtral",  # experts that transformers renames and stacks
        "deepseek-v3",  # values smaller than keys, and a buffer in the checkpoint
    ],
)
def test_transformers_can_be_forced(tiny_model, family):
    assert error_of(tiny_model(family), model_impl="transformers") < TOLERANCE


def test_rope_that_is_interleaved_and_partial(tiny_model):
    assert error_of(tiny_model("Glm4", head_dim=16, **NO_SPECIAL_IDS)) < TOLERANCE


def test_another_architecture_runs_with_a_notice(tiny_model, caplog):
    folder = tiny_model("Cohere", **NO_SPECIAL_IDS)  # it scales its logits
    assert error_of(folder) < TOLERANCE
    assert "CohereForCausalLM runs on transformers' code" in caplog.text
    assert TOLERANCE < error_of(folder, quantization="int8") < 0.2
    with pytest.raises(ConfigError, match="CohereForCausalLM is not supported; paceline runs"):
        start(folder, model_impl="paceline")


def test_layers_may_differ_in_the_size_and_number_of_their_heads(tiny_model):
    """Gemma 4's full-attention layers have larger heads, and here fewer of them for keys and values."""
    folder = tiny_model(
        "Gemma4Text",
        head_dim=16,
        global_head_dim=32,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        sliding_window=24,
        vocab_size_per_layer_input=512,
        hidden_size_per_layer_input=8,
    )
    tensors = {
        name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()
    }
    assert [len(tensors[f"model.layers.{index}.self_attn.q_proj.weight"]) for index in range(3)] == [
        96,
        96,
        192,
    ]
    assert error_of(folder) < TOLERANCE


def swaps_of(name, **fields):
    sizes = dict(vocab_size=64, hidden_size=96, intermediate_size=80, num_hidden_layers=2, head_dim=16)
    heads = dict(num_attention_heads=6, num_key_value_heads=2)
    config = getattr(transformers, f"{name}Config")(**deepcopy(sizes | heads | NO_SPECIAL_IDS | fields))
    return probe_model(config, EngineConfig(model="unused")).swaps


def kinds(swaps):
    """Name each kind of swap. Linear modules that share a GEMM are a kind of their own."""
    fused = {"FusedLinear" for swap in swaps if len(getattr(swap, "modules", ())) > 1}
    return {type(swap).__name__.removesuffix("Swap") for swap in swaps} - {"Linear"} | fused


EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("Llama", {}, "Block Norm"),
        ("Qwen3Moe", EXPERTS, "Block Norm"),
        ("GptOss", dict(num_local_experts=6), "Attention Experts Norm"),  # sinks; transposed experts
        ("Cohere", {}, "Attention MLP"),  # interleaved RoPE
        ("Olmo2", {}, "FusedLinear MLP Norm"),  # one norm over all heads
        ("Phi3", {}, "Block Norm"),  # its projections are stored fused
        ("SmolLM3", dict(no_rope_layer_interval=2), "Block Norm"),
        ("Gemma3Text", dict(sliding_window_pattern=2), "Attention MLP Norm"),  # norms after each half too
        ("Granite", dict(residual_multiplier=0.5), "Attention MLP Norm"),
        ("Glm4Moe", dict(n_routed_experts=8, n_group=2, moe_intermediate_size=32, num_experts_per_tok=2),
         "Block Norm"),
        ("Qwen2Moe", EXPERTS | dict(shared_expert_intermediate_size=32), "Attention Experts MLP Norm"),
        # Each of these differs from one of our operations only for some inputs, or only slightly.
        ("Olmo", dict(clip_qkv=50.0), "FusedLinear MLP"),
        ("Ministral3", {}, "FusedLinear MLP Norm"),  # it scales the queries at late positions
        ("Llama", dict(hidden_act="gelu"), "Attention FusedLinear Norm"),
    ],
)  # fmt: skip
def test_a_module_is_swapped_only_if_it_computes_what_ours_does(name, fields, expected):
    assert kinds(swaps_of(name, **fields)) == set(expected.split())


def test_the_check_at_start_covers_the_swaps(monkeypatch, caplog):
    monkeypatch.setattr(recognition, "_same_output", lambda actual, expected: True)
    assert kinds(swaps_of("Granite", residual_multiplier=0.5)) == set()
    assert "results change with our fused layers" in caplog.text


@pytest.mark.parametrize("name", ["modelopt-mixed-experts", "nf4"])
def test_quantised_checkpoints_load_into_the_swapped_layers(name):
    assert quantized_errors(QUANTIZED / name, device="cpu", model_impl="transformers").mean() < 3e-4


@pytest.mark.parametrize("name", ["Gemma3", "Qwen3VL"])  # transformers renames the first one's tensors
def test_a_multimodal_checkpoint_serves_text(tmp_path, name):
    text = dict(vocab_size=512, hidden_size=64, intermediate_size=64, num_hidden_layers=2, head_dim=16)
    text |= dict(
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256, initializer_range=0.2
    )
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    if name == "Qwen3VL":
        text["rope_parameters"] = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
        vision = dict(hidden_size=32, intermediate_size=32, depth=1, num_heads=2, deepstack_visual_indexes=[])
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    (reply,) = run(start(str(tmp_path), model_impl="transformers"), greedy([SENT[1]], 1, prompt_logprobs=0))
    expected = reference_logprobs(model, SENT[1])[range(len(SENT[1]) - 1), SENT[1][1:]]
    actual = torch.tensor([score.logprob for score in reply["started"].prompt_logprobs])
    assert (actual - expected).abs().max() < TOLERANCE


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize(
    ("family", "fields", "captured"),
    [
        ("qwen3-moe", {}, True),
        ("Qwen2Moe", EXPERTS | dict(shared_expert_intermediate_size=32), True),  # its own code routes
        # Dynamic RoPE reads the largest position on the host.
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)), False),
    ],
)
def test_a_model_is_captured_unless_it_waits_for_the_gpu(tmp_path, caplog, family, fields, captured):
    assert error_of(write_tiny_model(tmp_path, family, **fields), model_impl="transformers") < TOLERANCE
    assert ("without CUDA graphs" not in caplog.text) == captured


def test_a_checkpoint_saved_without_its_head(tiny_model, tmp_path):
    original = tiny_model("gpt2")
    tensors = {}
    for shard in Path(original).glob("*.safetensors"):
        tensors |= {name.removeprefix("transformer."): value for name, value in load_file(shard).items()}
    shutil.copy(Path(original, "config.json"), tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    assert error_of(str(tmp_path), original, model_impl="transformers") < TOLERANCE


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [
        ("Mamba", {}, "a state that our kernels lack"),
        ("Jamba", dict(attn_layer_offset=1, num_experts=2), "a state that our kernels lack"),
        ("MiniMax", dict(num_local_experts=2), "a state that our kernels lack"),  # lightning attention
        ("Roberta", dict(is_decoder=True), "marks positions in a way of its own"),
        ("Falcon", dict(alibi=True), "mask or bias|does not use|fails around"),
        ("Llama4Text", dict(attention_chunk_size=64, num_local_experts=2), "chunked"),
        ("Gemma3Text", dict(use_bidirectional_attention=True), "bidirectional"),
        ("XGLM", {}, "does not use transformers' attention interface"),
        ("T5", {}, "has an encoder"),
        ("ViT", {}, "does not generate text"),
        ("Olmo2", dict(architectures=["Olmo2WithValueHead"]), "generates with Olmo2ForCausalLM"),
        ("Phimoe", dict(rope_parameters=LONG_ROPE | PHI_MOE), "LongRoPE"),
    ],
)
def test_what_would_be_wrong_is_refused_from_the_config_alone(tmp_path, name, fields, reason):
    sizes = dict(vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    heads = dict(num_attention_heads=4, num_key_value_heads=4)
    config = getattr(transformers, f"{name}Config")(**sizes, **heads, **json.loads(json.dumps(fields)))
    config.save_pretrained(tmp_path)
    named = (config.architectures or [config.model_type])[0]
    with pytest.raises(ConfigError, match=f"architecture {named} is not supported .*({reason})"):
        start(str(tmp_path), model_impl="transformers", max_model_len=9)


def test_remote_code_needs_its_flag(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    fields = dict(model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    folder = renamed(tiny_model(), tmp_path / "model", **fields)
    Path(folder, "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    with pytest.raises(ConfigError, match="--trust-remote-code"):
        start(folder)
    assert not list(tmp_path.glob("modules/**/own.py"))
    assert error_of(folder, tiny_model(), trust_remote_code=True) < TOLERANCE
