"""`bench load`: the flags of `vllm bench serve`, and its result file."""

import json

import pytest
from answering_server import invoke

from paceline_bench.errors import BadInput
from paceline_bench.vllm_compat.bench_serve import parse_flags, suite_for


def test_load_stands_in_for_vllm_bench_serve(wire, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    server = wire()
    flags = "--tokenizer random:tiny --dataset-name random --random-input-len 12"
    flags += " --random_output_len=5 --ignore-eos"
    flags += " --num-prompts 3 --max-concurrency 2 --goodput ttft:9000 tpot:9000 --top-p 0.5 --num-warmups 0"
    flags += " --metric-percentiles 99.9 --save-result --save-detailed --metadata tp=1"
    assert invoke("load", server.url + "/v1/", *flags.split()).exit_code == 0
    (path,) = tmp_path.glob("openai-infqps-concurrency2-wire-*.json")
    result = json.loads(path.read_text())
    assert (result["input_lens"], result["output_lens"], result["tp"]) == ([12] * 3, [5] * 3, "1")
    assert result["request_goodput"] == result["request_throughput"]
    assert "p99.9_ttft_ms" in result and server.timed[0].body["top_p"] == 0.5
    for wrong, message in (
        ("--num-promts 2", "'num_prompts'"),
        ("--ready-check-timeout-sec x", "ready_timeout_s"),
        ("--dataset-path chats.json", "dataset_path needs a dataset_name"),
        ("--goodput ttft=5", "such as ttft:500"),
        ("--temperature 0,7", "temperature must be a number"),
        ("--dataset-name timed_trace --timed-trace-sec-multiplier 0", "a number above 0"),
    ):
        with pytest.raises(BadInput, match=message):
            invoke("load", server.url, *wrong.split())


@pytest.mark.parametrize(
    ("name", "root", "tokenizer"),
    [
        ("coder", "org/model", "org/model"),
        ("org/model", "/far/away", None),
        ("coder", None, None),
        ("gpt2", "/far/away", None),
    ],
)
def test_the_model_behind_a_served_name_gives_the_tokenizer(wire, name, root, tokenizer):
    server = wire(pages={"/v1/models": {"data": [{"id": name, "root": root}]}})
    for flags in ([], ["--model", name]):
        suite = suite_for(parse_flags([server.url, *flags]))
        assert (suite.model, suite.tokenizer) == (name, tokenizer)


SMALL = (
    "--tokenizer",
    "random:tiny",
    "--num-prompts",
    1,
    "--input-len",
    8,
    "--output-len",
    2,
    "--num-warmups",
    0,
)


@pytest.mark.parametrize("assignment", ["round-robin", "random"])
def test_lora_flags_become_the_workloads_adapters(assignment):
    words = [
        "--model",
        "m",
        "--lora-assignment",
        assignment,
        "--lora-modules",
        "sql",
        "poems",
        "http://127.0.0.1:1",
    ]
    suite = suite_for(parse_flags(words))
    workload = suite.tests[0].workload
    assert (workload.adapters, workload.adapter_assignment) == (["sql", "poems"], assignment)
    assert suite.engines["server"].url == "http://127.0.0.1:1"


def test_a_result_file_is_never_replaced(wire, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server, path = wire(), tmp_path / "result.json"
    path.write_text('{"notes": "mine"}')
    for flag, message in (("--save-result", "already exists"), ("--append-result", "does not hold results")):
        with pytest.raises(BadInput, match=message):
            invoke("load", server.url, *SMALL, flag, "--result-filename", path)
    assert (path.read_text(), server.timed) == ('{"notes": "mine"}', [])

    path.write_text('{"request_rate": 1}')
    invoke("load", server.url, *SMALL, "--append-result", "--result-filename", path)
    assert [json.loads(line)["request_rate"] for line in path.read_text().splitlines()] == [1, "inf"]
