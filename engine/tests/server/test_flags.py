import logging
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.vllm_options import (
    IGNORED,
    ONLY_AT,
    UNSUPPORTED_SERVER_VARIABLES,
    UNSUPPORTED_VARIABLES,
    VARIABLES,
)
from paceline.server.flags import read_flags
from paceline.server.openai.schemas import ChatRequest, CompletionRequest, ResponsesRequest
from paceline.server.settings import ServerConfig


def read(line):
    return read_flags("serve", shlex.split(line), EngineConfig, FrontendConfig, ServerConfig)


def test_vllm_spellings():
    engine, frontend, server = read(
        "--enforce-eager m --dtype half --max_model_len=8K --max-num-batched-tokens 2k --seed -1 -tp 1"
        " --no-enable-prefix-caching --served-model-name a b --gpu-memory-utilization .5 --api-key 123"
        """ --hf-overrides '{"a": 1}' --hf-overrides.b 2 --allowed-origins '["x"]' --max-logprobs 5"""
        " --model-impl vllm --trust-remote-code --pooler-config.pooling_type MEAN"
    )
    assert engine == EngineConfig(
        model="m",
        enforce_eager=True,
        dtype="float16",
        max_model_len=8192,
        max_num_batched_tokens=2000,
        seed=-1,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        hf_overrides={"a": 1, "b": 2},
        model_impl="paceline",
        trust_remote_code=True,
        pooler_config={"pooling_type": "MEAN"},
    )
    assert frontend.max_logprobs == 5
    assert server == ServerConfig(served_model_name=["a", "b"], api_key=["123"], allowed_origins=["x"])
    assert server.host == "127.0.0.1"


@pytest.mark.parametrize(
    "flags",
    [
        "--disable-uvicorn-access-log",
        "--language-model-only",
        "--disable-access-log-for-endpoints /health",
        "--enable-auto-tool-choice",
        "--swap-space 4",
    ],
)
def test_a_flag_may_come_before_the_model(flags):
    assert read(f"{flags} m")[0].model == "m"


def test_dotted_keys_nest():
    engine, *_ = read("m --hf-overrides.rope_scaling.factor 4.0 --hf-overrides.rope_scaling.rope_type=yarn")
    assert engine.hf_overrides == {"rope_scaling": {"factor": 4.0, "rope_type": "yarn"}}


@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        ("--hf-overrides.a+ x,y --hf-overrides.a+=z", {"a": ["x", "y", "z"]}),
        ("--hf-overrides.a 32K --hf-overrides.b.c 2k", {"a": 32768, "b": {"c": 2000}}),
        ("""--hf-overrides.a 1 --hf-overrides '{"a": 0, "b": 2}'""", {"a": 1, "b": 2}),
    ],
)
def test_dotted_keys_take_lists_and_sizes_wherever_they_stand(flags, overrides):
    assert read(f"m {flags}")[0].hf_overrides == overrides


def test_tuning_flags_get_one_notice(caplog):
    with caplog.at_level(logging.INFO, "paceline"):
        engine, *_ = read("--disable-log-requests m -O3 --cudagraph-capture-sizes 1 2 --no-async-scheduling")
    assert engine == EngineConfig(model="m")
    (notice,) = caplog.messages
    assert "--cudagraph-capture-sizes" in notice


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "a model is needed"),
        ("m other", "follows no flag"),
        ("m --lora-dtype float16", "--lora-dtype float16 is not supported"),
        ("m --max-model 9", "--max-model is not supported; did you mean --max-model-len"),
        ("m --master-port 4", "--master-port is not supported"),
        ("m --dtype int3", "--dtype cannot be 'int3': it must be one of auto"),
        ("m --max-logprobs -1", "max_logprobs must be at least 0"),
        ("m -dp 0", "data_parallel_size must be at least 1"),
        ("m -dp 1000", "data_parallel_size must be at most 64"),
        ("m --data-parallel-routing best", "must be one of prefix, round_robin"),
        ("m -tp 2 --distributed-executor-backend uni", "uni runs one device, not 2"),
        ("m --model-loader-extra-config.tensorizer_uri w.tensors", "needs load_format tensorizer"),
        ("m --no-speculation --speculative-config.method suffix", "which --no-speculation turns off"),
        ("m --lora-modules a=b", "lora_modules needs enable_lora"),
        ("m --max-loras 2 --max-cpu-loras 1", "max_cpu_loras must be at least max_loras"),
        ("m --kv-offloading-size nan", "kv_offloading_size must be a positive number"),
        ("m --kv-offloading-size 1 --no-enable-prefix-caching", "need enable_prefix_caching"),
        ("m -dp 2 --kv-transfer-config.kv_role kv_both", "not supported with tensor, pipeline or data"),
        ("m --model n", "the model is already 'm'"),
        ("m --config a.yaml --config b.yaml", "the config is already 'a.yaml'"),
        ("m --no-api-key", "--no-api-key is not supported"),
        ("m --port", "--port needs a value"),
        ("m --port many", "--port cannot be 'many'"),
        ("m --port 70000", "port must be from 0 to 65535"),
        ("m --hf-overrides {", "--hf-overrides cannot be"),
        ("m --config missing.yaml", "missing.yaml cannot be read"),
    ],
)
def test_refusals_name_the_flag(line, cause):
    with pytest.raises(ConfigError, match=cause):
        read(line)


def test_the_command_line_wins_over_a_config_file(tmp_path):
    path = tmp_path / "flags.yaml"
    path.write_text("model: m\nport: 1\nmax-num-seqs: 4\nno-enable-prefix-caching: true\napi-key: k\n")
    engine, _, server = read(f"--config {path} --port 2")
    assert engine == EngineConfig(model="m", max_num_seqs=4, enable_prefix_caching=False)
    assert (server.port, server.api_key) == (2, ["k"])


def test_tracing_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    monkeypatch.delitem(sys.modules, "paceline.server.tracing", raising=False)
    with pytest.raises(ConfigError, match=r"pip install 'paceline\[tracing\]'"):
        import paceline.server.tracing  # noqa: F401


def test_help_lists_every_kind_of_setting(capsys):
    with pytest.raises(SystemExit):
        read("--help")
    text = capsys.readouterr().out
    assert all(
        flag in text for flag in ("--no-enable-prefix-caching", "--chat-template", "--api-server-count")
    )


def test_the_manual_lists_every_flag_and_field():
    page = "".join((Path(__file__).parents[3] / "docs" / name).read_text() for name in ("cli.md", "vllm.md"))
    flags = [
        *IGNORED,
        *ONLY_AT,
        *(entry.name for kind in (EngineConfig, FrontendConfig, ServerConfig) for entry in fields(kind)),
    ]
    names = ["--" + name.replace("_", "-") for name in flags]
    names += [
        name for body in (CompletionRequest, ChatRequest, ResponsesRequest) for name in body.__struct_fields__
    ]
    names += [*VARIABLES, *UNSUPPORTED_VARIABLES, *UNSUPPORTED_SERVER_VARIABLES]
    assert [name for name in names if f"`{name}`" not in page] == []
