"""`bench load`: the flags of `vllm bench serve`, and its result file."""

import json

import pytest
from answering_server import invoke

from paceline_bench.errors import BadInput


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
