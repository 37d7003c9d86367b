"""A prefill and a decode server, as real processes."""

import json
import re
import subprocess
import sys

import psutil
import pytest
import torch
from fake_worker import pair_settings
from http_client import Server

from paceline import LLM, SamplingParams

pytestmark = pytest.mark.slow


KEY = {"Authorization": "Bearer shared"}


@pytest.fixture(scope="module")
def roles():
    return pair_settings()


@pytest.fixture(scope="module")
def pair(folder, roles):
    words = [sys.executable, "-m", "paceline", "serve", folder, "--port", "0", "--served-model-name", "tiny"]
    words += ["--device", "cpu", "--api-key", "shared", "--kv-offloading-size", "0.1", "--kv-transfer-config"]
    processes = [
        subprocess.Popen([*words, json.dumps(each)], stderr=subprocess.PIPE, text=True) for each in roles
    ]
    try:
        urls = [
            next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            for process in processes
        ]
        yield psutil.Process(processes[0].pid), *map(Server, urls)
    finally:
        for process in processes:
            process.terminate()
            process.communicate()


def test_the_key_guards_the_producers_port(pair, roles, folder, caplog):
    stranger = LLM(folder, device="cpu", kv_offloading_size=0.1, kv_transfer_config=roles[1])
    (output,) = stranger.generate(list(range(200, 300)), SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.num_cached_tokens == 0
    assert "the API key is missing or wrong" in caplog.text
    assert re.search(r"vllm:prefix_cache_queries_total\S+ 0", pair[1].fetch("/metrics", headers=KEY)[1])


def test_the_decoder_takes_blocks_and_prefills_once_the_other_is_killed(pair, reference):
    process, prefill, decode = pair

    def cached_tokens(server, first, **fields):
        prompt = list(range(first, first + 100))
        body = dict(prompt=prompt, max_tokens=8, temperature=0, ignore_eos=True, return_token_ids=True)
        reply = server.fetch("/v1/completions", body | fields, KEY)[1]
        tokens = reply["choices"][0]["token_ids"]
        assert tokens == reference(torch.tensor([prompt + tokens])).logits[0, 99:-1].argmax(-1).tolist()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_tokens(decode, 10) == 96
    # A proxy calls one and then the other. What it says of addresses is not read.
    assert cached_tokens(prefill, 20, kv_transfer_params={"do_remote_decode": True}) == 0
    assert cached_tokens(decode, 20, kv_transfer_params={"remote_host": "127.0.0.1"}) == 96
    assert re.search(
        r"vllm:external_prefix_cache_hits_total\S+ 192", decode.fetch("/metrics", headers=KEY)[1]
    )
    doomed = [*process.children(), process]
    for each in doomed:
        each.kill()
    assert cached_tokens(decode, 30) == 0
