"""Each kind's command line, and its protocol against a server that speaks as its documentation says."""

import json
import shlex
from importlib.metadata import EntryPoint, EntryPoints
from pathlib import Path

import pytest
from wire_server import token

from paceline_bench.checkpoints.shapes import SHAPES
from paceline_bench.engines import kind as kinds
from paceline_bench.engines.command import build_command, flags
from paceline_bench.engines.kinds import vllm
from paceline_bench.engines.support import why_not_here
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Engine

COMMON = {"dtype": "float16", "max_model_len": 99, "tensor_parallel_size": 2, "enable_prefix_caching": False}


def command_of(**engine):
    return build_command(Launch("e", Engine(**engine), "org/m"), 7, Path("/s"))


@pytest.mark.parametrize(
    ("kind", "ending", "env", "unapplied"),
    [
        (
            "vllm",
            "--dtype float16 --max-model-len 99 --tensor-parallel-size 2 --no-enable-prefix-caching",
            {},
            0,
        ),
        ("sglang", "--dtype float16 --context-length 99 --tp-size 2 --disable-radix-cache", {}, 0),
        ("lmdeploy", "--server-port 7 --dtype float16 --session-len 99 --tp 2", {}, 0),
        ("tgi", "--dtype float16 --max-total-tokens 99 --num-shard 2", {"PREFIX_CACHING": "0"}, 0),
        ("trtllm", "--max_seq_len 99 --tp_size 2 --extra_llm_api_options /s/no-reuse.yaml", {}, 1),
        ("mii", "--port 7 --max-length 99 --tensor-parallel 2", {}, 1),
        ("llamacpp", "--port 7 --ctx-size 99 --no-cache-prompt", {}, 2),
        ("ollama", "ollama serve", {"OLLAMA_CONTEXT_LENGTH": "99", "OLLAMA_HOST": "127.0.0.1:7"}, 3),
        ("triton", "--http-port=7 --allow-grpc=false --allow-metrics=false", {}, 4),
    ],
)
def test_common_settings_become_each_kinds_own(kind, ending, env, unapplied):
    command = command_of(kind=kind, args=COMMON)
    assert shlex.join(command.words).endswith(ending)
    assert (command.env.items() >= env.items(), len(command.unapplied)) == (True, unapplied)
    assert "127.0.0.1" in repr((command.words, command.env))


def test_a_value_is_one_word_whatever_it_holds():
    assert flags("speculative_config", {"model": "a b", "n": 4}) == [
        "--speculative-config",
        '{"model":"a b","n":4}',
    ]
    assert flags("name", "$(rm x); y") == ["--name", "$(rm x); y"]
    assert [flags("a_b", value) for value in ("", True, False, None, [1, 2], 0)] == [
        *(["--a-b"], ["--a-b"], ["--no-a-b"], []),
        *(["--a-b", "1", "2"], ["--a-b", "0"]),
    ]


def test_an_interpreter_and_a_container():
    assert command_of(kind="trtllm", python="/env/bin/python").words[0] == "/env/bin/trtllm-serve"
    assert command_of(kind="sglang", python="/env/py").words[:3] == ["/env/py", "-m", "sglang.launch_server"]
    command = command_of(kind="vllm", image="vllm/vllm-openai:v1", api_key="sk-12345")
    assert shlex.join(command.words).endswith(
        "vllm vllm/vllm-openai:v1 serve org/m --host 127.0.0.1 --port 7 --enable-prompt-tokens-details"
    )
    assert "VLLM_API_KEY" in command.words and "sk-12345" not in repr(command.words)
    assert command.container == command.words[command.words.index("--name") + 1]


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        ({"kind": "tgi", "program": "/nowhere/launcher"}, "there is no program /nowhere/launcher"),
        ({"kind": "mii"}, "cannot import mii"),
        ({"kind": "vllm", "python": "${UNSET_PYTHON}"}, "environment variable UNSET_PYTHON"),
        ({"kind": "paceline", "args": {"tensor_parallel_size": 64}}, "needs 64 GPUs"),
        ({"kind": "paceline", "args": {"-tp": 8, "-dp": "8"}}, "needs 64 GPUs"),
    ],
)
def test_an_engine_that_cannot_run_here_is_skipped_with_the_reason(engine, reason):
    assert reason in why_not_here(Launch("e", Engine(**engine), "m"))


def test_a_test_that_an_engine_would_ignore_part_of_is_skipped(wire, run_rows):
    tests = [{"name": "a", "workload": {"json_schema": {}}}, {"name": "b", "endpoint": "chat"}]
    rows = run_rows({"e": {"kind": "triton", "url": wire().url}}, *tests)
    assert [row.notes for row in rows] == [["e does not support json_schema."], ["e has no chat endpoint."]]


def test_a_kind_may_come_from_an_entry_point(monkeypatch):
    plugin = EntryPoint("mine", "paceline_bench.engines.kinds.vllm:KIND", kinds.ENTRY_POINTS)
    monkeypatch.setattr(kinds, "entry_points", EntryPoints([plugin]).select)
    monkeypatch.setattr(kinds, "kind_names", kinds.kind_names.__wrapped__)
    assert kinds.find_kind.__wrapped__("mine") is vllm.KIND


async def tgi(asked):
    inputs, parameters = asked.body["inputs"], asked.body["parameters"]
    if asked.path != "/generate_stream" or parameters.get("temperature") == 0 or not isinstance(inputs, str):
        return asked.answer({"error": "Input validation error", "error_type": "validation"}, 422)
    count, piece = (
        parameters["max_new_tokens"],
        {"token": {"id": 5, "text": " a", "special": False}, "details": None},
    )
    details = {"finish_reason": "length", "generated_tokens": count, "input_length": len(inputs.split())}
    asked.send(*[piece] * (count - 1), piece | {"generated_text": " a" * count, "details": details})


async def triton_llm_api(asked):
    inputs = ("text_input", "streaming", "return_finish_reason", "sampling_param_")
    if asked.path != "/v2/models/tensorrt_llm/generate_stream":
        return asked.answer({"error": "Request for unknown model"}, 400)
    if not (all(key.startswith(inputs) for key in asked.body) and asked.body["streaming"]):
        return asked.answer({"error": "unexpected inference input"}, 400)
    count = asked.body["sampling_param_max_tokens"]
    so_far = [{"text_output": " a" * length, "finish_reason": "None"} for length in range(1, count)]
    asked.send(*so_far, {"text_output": " a" * count, "finish_reason": "length"})


async def triton_ensemble(asked):
    if asked.path != "/v2/models/ensemble/generate_stream" or "model" in asked.body:
        return asked.answer({"error": "no such input"}, 400)
    asked.send(*[{"model_name": "ensemble", "text_output": " a"}] * asked.body.get("min_tokens", 1))


async def mii(asked):
    if not isinstance(asked.body["prompt"], str) or asked.body.get("temperature") == 0:
        return asked.answer({"object": "error", "message": "invalid"}, 400)
    # The model wants to stop at once. MII holds it until the prompt and the output reach `min_tokens`.
    count = max(1, min(asked.body["max_tokens"], asked.body.get("min_tokens", 0) - asked.prompt_len + 1))
    reason = "length" if count == asked.body["max_tokens"] else "stop"
    asked.send(*[token()] * (count - 1), token(finish_reason=reason), b"[DONE]")


async def honours_ignore_eos(asked):
    asked.generate(None if asked.body.get("ignore_eos") else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "script", "pages", "notes"),
    [
        ("tgi", tgi, {"/info": {"version": "1.2"}}, ["as text"]),
        ("triton", triton_llm_api, {"/v2": {"version": "1.2"}}, ["estimates", "as text"]),
        ("triton", triton_ensemble, {"/v2": {"version": "1.2"}}, ["estimates", "as text"]),
        ("mii", mii, {}, ["estimates", "as text"]),
        ("lmdeploy", honours_ignore_eos, {}, ["as text"]),
        ("sglang", honours_ignore_eos, {"/server_info": {"version": "1.2"}}, []),
        ("sglang", honours_ignore_eos, {"/get_server_info": {"version": "1.2"}}, []),
        ("trtllm", honours_ignore_eos, {"/version": {"version": "1.2"}}, []),
        ("vllm", honours_ignore_eos, {"/version": {"version": "1.2"}}, []),
    ],
)
def test_each_protocol(wire, run_rows, kind, script, pages, notes):
    (row,) = run_rows(
        {"e": {"kind": kind, "url": wire(script, script, pages).url}}, {"workload": {"counting": False}}
    )
    assert (row.problems, row.metrics["total_input_tokens"], row.metrics["total_output_tokens"]) == (
        [],
        16,
        8,
    )
    assert row.server.version == ("1.2" if pages else None)
    assert all(part in note for part, note in zip(notes, row.notes, strict=True))


@pytest.mark.slow
def test_an_engine_that_cannot_ignore_eos_gives_every_engine_counting_prompts(wire, run_rows):
    peers = {"tgi": wire(tgi, tgi), "lmdeploy": wire()}
    run_rows(
        {kind: {"kind": kind, "url": peer.url} for kind, peer in peers.items()},
        {"workload": {"input_len": 99}},
    )
    assert peers["tgi"].timed[0].body["inputs"] == peers["lmdeploy"].timed[0].body["prompt"]
    assert peers["lmdeploy"].timed[0].body["prompt"].endswith("111, 112,")


def test_vllms_log_gives_its_precision_and_capacity():
    class Server:
        def json(self, path):
            return {"version": "0.26.0"}

    log = (
        "config: model='m', dtype=torch.bfloat16, max_seq_len=16384, quantization=fp8, "
        "kv_cache_dtype=auto, device_config=cuda\nINFO GPU KV cache size: 446,512 tokens\n"
    )
    assert list(vllm.describe(Server(), log).values()) == ["0.26.0", "cuda", "bfloat16", "fp8", 446_512]


@pytest.mark.parametrize(
    ("shape", "published"),
    [("llama-8b", "Meta-Llama-3.1-8B"), ("qwen3-0.6b", "Qwen3-0.6B"), ("qwen3-30b-a3b", "Qwen3-30B-A3B")],
)
def test_a_random_shape_is_the_published_models(public_data, shape, published):
    config = json.loads((public_data / "model-configs" / published / "config.json").read_text())
    differing = {key for key, value in SHAPES[shape].items() if config.get(key, value) != value}
    assert differing == {"bos_token_id", "eos_token_id", "max_position_embeddings"}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_loads_every_weight_of_a_random_checkpoint(tmp_path, shape):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from paceline_bench.checkpoints.write_random import write_checkpoint

    small = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32, "vocab_size": 512}
    write_checkpoint(SHAPES[shape] | small | ({"num_experts": 8} if "a3b" in shape else {}), tmp_path)
    _, found = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    assert len(AutoTokenizer.from_pretrained(tmp_path)(" a ab").input_ids) == 2
