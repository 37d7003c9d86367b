"""vLLM's suite files: what they become, and what each engine is given."""

import json
import re

import pytest
from answering_server import invoke

from paceline_bench.errors import BadInput
from paceline_bench.runner.cells import expand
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
def test_a_slip_in_vllms_file_does_not_change_the_work_in_silence(tmp_path, change, message):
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
