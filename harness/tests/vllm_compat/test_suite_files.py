"""vLLM's suite files: what they become, and what each engine is given."""

import json
import re

import pytest
from answering_server import invoke

from paceline_bench.errors import BadInput
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.cells import expand
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import Choices, read_suite

SERVING = {
    "test_name": "serving_a",
    "qps_list": [1],
    "server_parameters": {"model": "m", "tensor_parallel_size": 1},
    "client_parameters": {"dataset_name": "sharegpt", "dataset_path": "a", "goodput": "ttft:1"},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Max_Concurency_List": [1]}, "did you mean 'max_concurrency_list'?"),
        ({"client_parameters": {"num-prompts": 1, "num_prompts": 2}}, "num_prompts is given twice"),
        ({"client_parameters": SERVING["client_parameters"] | {"ignore_eos": "no"}}, "true, false or"),
        ({"test_name": "startup_a", "parameters": {"model": "m"}}, "begins latency_ or throughput_"),
    ],
)
def test_a_typo_in_vllms_file_is_refused(tmp_path, change, message):
    (path := tmp_path / "tests.json").write_text(json.dumps([SERVING | change]))
    with pytest.raises(BadInput, match=f"tests.json: test 1: .*{re.escape(message)}"):
        read_suite(path)


@pytest.mark.parametrize(
    ("name", "cells", "servers"),
    [
        ("genai-perf-tests", 4, 1),
        ("latency-tests", 3, 3),
        ("latency-tests-cpu", 1, 1),
        ("nightly-tests", 150, 10),
        ("serving-tests", 13, 4),
        ("serving-tests-cpu", 70, 2),
        ("serving-tests-cpu-2025", 32, 4),
        ("throughput-tests", 3, 3),
    ],
)
def test_check_accepts_vllms_files(public_data, name, cells, servers):
    ended = invoke("check", public_data / "vllm-suites" / f"{name}.json")
    assert ended.exit_code == 0
    assert f"Cells: {cells}. Servers: {servers}." in ended.stdout


def test_vllms_files_keep_their_meaning(public_data):
    def cell(name, select, *engines):
        return expand(
            read_suite(public_data / "vllm-suites" / f"{name}.json", Choices(select, list(engines)))
        )[0]

    latency = cell("latency-tests", "70B", "paceline")
    assert (latency.test.warmup, latency.test.iterations, latency.test.sampling) == (
        5,
        15,
        {"temperature": 1},
    )
    assert latency.launch.engine.args == {
        "tensor_parallel_size": 4,
        "load_format": "dummy",
        "enable_prefix_caching": False,
    }
    laid_over = cell("serving-tests-cpu", "tp2_random_128_2048", "sglang")
    assert laid_over.info.swept == {"qps": "inf", "concurrency": 12, "input_len": 128, "output_len": 2048}
    assert laid_over.launch.engine.args == {
        "tensor_parallel_size": 2,
        "dtype": "bfloat16",
        "trust_remote_code": "",
    }
    assert not cell("serving-tests", "8B").test.workload.forces_length
    sonnet = cell("nightly-tests", "8B_tp1_sonnet_512_16").test.workload
    assert (sonnet.input_len, sonnet.output_len, sonnet.prefix_len, sonnet.forces_length) == (
        512,
        16,
        50,
        True,
    )
    assert cell("genai-perf-tests", "").test.endpoint == "chat"


@pytest.mark.parametrize(("dataset", "qps"), [("timed_trace", "trace"), ("burstgpt", [4])])
def test_only_vllms_timed_trace_keeps_its_times_under_a_rate(tmp_path, dataset, qps):
    client = {"dataset_name": dataset, "dataset_path": "trace"}
    test = {"test_name": "serving_a", "qps_list": [4], "server_parameters": {"model": "m"}}
    (path := tmp_path / "tests.json").write_text(json.dumps([test | {"client_parameters": client}]))
    assert read_suite(path).tests[0].qps == qps


@pytest.fixture
def vllm_file(tmp_path):
    """Writes a serving test with these server and client parameters."""

    def write(server=None, client=None, **keys):
        small = {"num_prompts": 3, "random_input_len": 40, "random_output_len": 4, "num_warmups": 0}
        test = {"test_name": "serving_a", "qps_list": ["inf"]} | keys
        test["server_parameters"] = {"model": "random:tiny"} | (server or {})
        test["client_parameters"] = small | (client or {})
        (path := tmp_path / "tests.json").write_text(json.dumps([test]))
        return path

    return write


def test_a_setting_that_changes_the_work_reaches_sglang(vllm_file):
    server = {"quantization": "fp8", "kv_cache_dtype": "fp8", "seed": 7, "tokenizer": "org/words"}
    server |= {"load_format": "dummy", "max_num_seqs": 8, "enforce_eager": ""}
    path = vllm_file(server, server_environment_variables={"VLLM_USE_X": 1, "OMP_NUM_THREADS": 3})
    command = invoke("check", path, "--engine", "sglang").stdout.splitlines()[0]
    assert command.endswith(
        "--quantization fp8 --kv-cache-dtype fp8_e4m3 --random-seed 7 --tokenizer-path org/words "
        "--load-format dummy"
    )
    assert "OMP_NUM_THREADS=3" in command and "VLLM_USE_X" not in command


@pytest.mark.parametrize("name", ["quantization", "speculative_config", "a_flag_of_next_year"])
def test_an_engine_that_cannot_apply_a_setting_is_skipped(vllm_file, tmp_path, name):
    out = tmp_path / "out"
    assert invoke("run", vllm_file({name: "x"}), "--engine", "transformers", "--out", out).exit_code == 1
    (row,) = read_summary(out).rows
    assert row.status == "skipped" and f"cannot apply vLLM's {name}" in row.notes[0]


def test_every_engine_loads_dummy_weights_or_none_does(vllm_file):
    path = vllm_file({"load_format": "dummy"})
    for peer, count in (("sglang", 2), ("lmdeploy", 0)):
        printed = invoke("check", path, "--engine", "vllm", "--engine", peer).stdout
        assert printed.count("--load-format dummy") == count


def test_a_nightly_test_in_fp8_skips_an_engine_that_would_run_in_16_bits(tmp_path):
    common = {"model": "m", "fp8": True, "neuralmagic_quantized_model": "m-fp8"}
    (path := tmp_path / "n.json").write_text(
        json.dumps([{"test_name": "a", "qps_list": [1], "common_parameters": common}])
    )
    (test,) = read_suite(path, Choices(engines=["sglang", "lmdeploy"])).tests
    assert test.engines["sglang"].model == "m-fp8" and "cannot apply" in test.engines["lmdeploy"].skip


@pytest.mark.slow
def test_the_clients_seed_tokenizer_and_percentiles_apply(vllm_file, wire, tmp_path):
    def lengths(seed):
        server = wire()
        client = {
            "seed": seed,
            "random_range_ratio": 0.9,
            "tokenizer": "random:tiny",
            "metric_percentiles": "75",
        }
        path = vllm_file({"model": str(tmp_path)}, client)  # This folder has no tokenizer.
        (row,) = run_suite(read_suite(path, Choices(engines=[server.url])), tmp_path / "out").rows
        assert "p75_ttft_ms" in row.metrics
        return sorted(asked.prompt_len for asked in server.timed)

    assert lengths(1) == lengths(1) != lengths(2)


def test_remote_host_is_not_timed_as_two_engines(vllm_file, monkeypatch):
    monkeypatch.setenv("REMOTE_HOST", "127.0.0.1")
    monkeypatch.setenv("REMOTE_PORT", "1")
    assert "vllm: http://127.0.0.1:1\n" in invoke("check", vllm_file()).stdout
    with pytest.raises(BadInput, match="REMOTE_HOST names one server"):
        invoke("check", vllm_file(), "--engine", "vllm", "--engine", "sglang")
