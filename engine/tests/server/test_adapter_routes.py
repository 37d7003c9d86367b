"""Adapters through the `openai` client and the Python API, on a tiny model with real weights."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import scripted
from http_client import Server
from scripted import threaded_server, wait_until
from tiny_adapters import EVERY, write_adapter
from tiny_models import reference_logprobs

from paceline import LLM, AsyncLLM, BeamSearchParams, LoRARequest, SamplingParams
from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.frontend.params import RequestError
from paceline.messages import StepOutput
from paceline.server.lora_registry import check_adapter_names
from paceline.server.settings import ServerConfig

pytestmark = pytest.mark.slow

SMALL = dict(dtype="float32", max_num_seqs=8, max_num_batched_tokens=64, num_gpu_blocks_override=64)
SMALL |= dict(block_size=16, enable_lora=True, enforce_eager=True)
PROMPT = list(range(40, 104))
GREEDY = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    """By name, each one's folder, and the model with it merged in."""
    kinds = {"a": (16, EVERY, 1), "b": (4, EVERY[:3], 2), "c": (8, EVERY[3:], 3)}
    folders = {name: tmp_path_factory.mktemp(name) for name in kinds}
    return {name: (str(at), write_adapter(at, reference, *kinds[name])) for name, at in folders.items()}


@pytest.fixture(scope="module")
def lora_server(folder, adapters):
    modules = [f"a={adapters['a'][0]}", json.dumps({"name": "b", "path": adapters["b"][0]})]
    options = SMALL | dict(lora_modules=modules, max_loras=2, max_cpu_loras=3)
    loop = start_engine(EngineConfig(model=folder, **options))
    with threaded_server(loop, folder, allow_runtime_lora_updating=True, **options) as url:
        yield Server(url, loop)


def check(model, tokens, logprobs, prompt=PROMPT):
    expected = reference_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    assert logprobs == pytest.approx(expected.max(1).values.tolist(), abs=3e-4)


def complete(server, name, model):
    """Returns how many tokens came from the cache."""
    fields = dict(temperature=0, logprobs=0, extra_body=dict(return_token_ids=True, ignore_eos=True))
    reply = server.client.completions.create(model=name, prompt=PROMPT, max_tokens=8, **fields)
    check(model, reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs)
    assert reply.model == name
    return reply.usage.prompt_tokens_details.cached_tokens


def check_output(model, output):
    (choice,) = output.outputs
    logprobs = [table[id].logprob for id, table in zip(choice.token_ids, choice.logprobs, strict=True)]
    check(model, choice.token_ids, logprobs)


def load(server, name, path, **fields):
    return server.fetch(LOAD, {"lora_name": name, "lora_path": str(path), **fields})[:2]


def test_other_weights_under_one_name_reuse_no_prefix(lora_server, reference, adapters, tmp_path):
    server, models = lora_server, {"tiny": reference} | {name: each[1] for name, each in adapters.items()}
    server.fetch("/reset_prefix_cache", b"")
    assert [complete(server, name, models[name]) for name in ("tiny", "a", "b", "a")] == [0, 0, 0, 48]
    shutil.copytree(adapters["a"][0], tmp_path, dirs_exist_ok=True)
    assert load(server, "new", tmp_path)[0] == 200
    assert complete(server, "new", models["a"]) == 48  # the same weights under another name
    shutil.copytree(adapters["c"][0], tmp_path, dirs_exist_ok=True)
    assert load(server, "new", tmp_path, load_inplace=True)[0] == 200
    assert complete(server, "new", models["c"]) == 0
    cards = [(card.id, card.parent, card.root) for card in server.client.models.list()]
    assert [card[0] for card in cards] == ["tiny", "a", "b", "new"]
    assert cards[-1] == ("new", "tiny", str(tmp_path))
    assert [server.client.models.retrieve(name).parent for name in ("tiny", "new")] == [None, "tiny"]
    with pytest.raises(openai.NotFoundError, match="'org/other' does not exist"):
        server.client.models.retrieve("org/other")
    assert server.fetch(UNLOAD, {"lora_name": "new"})[0] == 200
    with pytest.raises(openai.NotFoundError):
        complete(server, "new", None)


def test_chat_and_responses_choose_the_adapter(lora_server, adapters):
    client, fields = lora_server.client, dict(model="a", temperature=0)
    chat = client.chat.completions.create(
        messages=[{"role": "user", "content": "hi"}],
        max_tokens=24,
        logprobs=True,
        extra_body=dict(return_token_ids=True),
        **fields,
    )
    (choice,) = chat.choices
    logprobs = [each.logprob for each in choice.logprobs.content]
    check(adapters["a"][1], choice.token_ids, logprobs, chat.prompt_token_ids)
    response = client.responses.create(input="hi", max_output_tokens=24, **fields)
    assert (chat.model, response.model, response.output_text) == ("a", "a", choice.message.content)
    base = client.responses.create(input="hi", max_output_tokens=24, **fields | dict(model="tiny"))
    assert base.output_text != response.output_text


def test_a_request_in_flight_keeps_its_weights(lora_server, adapters, monkeypatch):
    server = lora_server
    load(server, "new", adapters["c"][0])
    monkeypatch.setattr(server.loop, "step", lambda: time.sleep(0.001) or StepOutput())
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(complete, server, "new", adapters["c"][1])
        wait_until(lambda: server.loop.busy)
        assert server.fetch(UNLOAD, {"lora_name": "new"})[0] == 200
        assert load(server, "new", adapters["a"][0])[0] == 200
        monkeypatch.undo()
        reply.result()
    server.fetch(UNLOAD, {"lora_name": "new"})


def test_a_request_that_loses_its_adapter_on_the_way_is_a_conflict(lora_server, monkeypatch):
    monkeypatch.setattr("paceline.server.service.Service.adapter_key", lambda *_: "dropped")
    for ask in (lora_server.complete, lora_server.stream_chat):
        with pytest.raises(openai.APIError, match="adapter was unloaded") as refusal:
            ask()
        assert refusal.value.body["code"] == 409


def test_bad_changes_are_refused_and_the_server_lives_on(lora_server, adapters, reference, tmp_path):
    server, good = lora_server, adapters["c"][0]
    write_adapter(tmp_path, reference, 32)
    damaged = shutil.copytree(good, tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"half")
    refusals = [
        (load(server, "x", damaged), 400, f"Cannot read {damaged}/adapter_model.safetensors: it is trunc"),
        (load(server, "a", tmp_path, load_inplace=True), 400, "rank 32, and max_lora_rank is 16"),
        (load(server, "x", tmp_path / "absent"), 400, "neither a folder"),
        (load(server, "x", "/a\0b"), 400, "neither a folder"),
        (load(server, "a", good), 400, "load_inplace"),
        (load(server, "tiny", good), 400, "base model"),
        (load(server, "", good), 400, "lora_name"),
        (server.fetch(UNLOAD, {"lora_name": "x"})[:2], 404, "not loaded"),
    ]
    load(server, "c", good)
    refusals.append((load(server, "x", good), 400, "max_cpu_loras is 3"))
    server.fetch(UNLOAD, {"lora_name": "c"})
    for (status, body), expected, reason in refusals:
        assert status == expected and reason in body["error"]["message"]
    complete(server, "a", adapters["a"][1])
    assert LOAD in server.fetch("/openapi.json")[1]["paths"]


def test_no_adapter_may_hide_behind_a_name_of_the_base(lora_server):
    with pytest.raises(ConfigError, match="names b, which is a name of the base"):
        check_adapter_names(ServerConfig(served_model_name=["x", "b"]), "tiny", lora_server.loop.info)


def test_the_routes_are_off_by_default_and_need_the_key(start_server, monkeypatch):
    assert load(start_server(enable_lora=True), "a", "/a")[0] == 404
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    server = start_server(enable_lora=True, api_key=["secret"])
    assert load(server, "a", "/a")[0] == server.fetch(UNLOAD, {"lora_name": "a"})[0] == 401
    assert server.fetch(LOAD, {}, {"Authorization": "Bearer secret"})[0] == 400


def test_a_server_that_takes_images_has_the_routes_too(scripted_folder):
    loop = scripted.ScriptedEngine(media="image")  # its other handlers run on threads
    with threaded_server(loop, scripted_folder, enable_lora=True, allow_runtime_lora_updating=True) as url:
        assert Server(url).fetch(UNLOAD, {"lora_name": "a"})[0] == 404


def test_every_front_end_and_replica_learns_of_a_change(scripted_folder, reference, tmp_path):
    for rank in (1, 2):
        write_adapter(tmp_path / str(rank), reference, rank, ("q_proj",))
    old, new = ((tmp_path / f"{rank}/adapter_model.safetensors").stat().st_size % 499 for rank in (1, 2))
    flags = "--port 0 --device cpu --api-server-count 3 --data-parallel-size 2 --enable-lora"
    words = [scripted.__file__, "serve", scripted_folder, *flags.split(), "--allow-runtime-lora-updating"]

    def token(name):
        body = {"model": name, "prompt": "hi", "max_tokens": 8, "return_token_ids": True}
        status, reply, _ = server.fetch("/v1/completions", body)
        return reply["choices"][0]["token_ids"][0] if status == 200 else None

    with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Server(next(at[0] for line in process.stderr if (at := re.search(r"http://\S+", line))))
            with ThreadPoolExecutor(12) as threads:  # each request has a connection of its own
                loads = threads.map(lambda name: load(server, name, tmp_path / "1")[0], "xyzx")
                assert sorted(loads) == [200, 200, 200, 400]
                assert load(server, "y", tmp_path / "2", load_inplace=True)[0] == 200
                assert server.fetch(UNLOAD, {"lora_name": "z"})[0] == 200
                assert list(threads.map(token, "xyz" * 12)) == [old, new, None] * 12
        finally:
            process.terminate()
            process.communicate()


def test_the_python_api(folder, reference, adapters):
    llm = LLM(folder, **SMALL)
    requests = [
        LoRARequest(name, index + 1, path) for index, (name, (path, _)) in enumerate(adapters.items())
    ]
    models = [model for _, model in adapters.values()]
    for _ in range(2):  # one adapter is kept between calls, and the others are read again
        outputs = llm.generate([PROMPT] * 4, GREEDY, use_tqdm=False, lora_request=[None, *requests])
        for model, output in zip([reference, *models], outputs, strict=True):
            check_output(model, output)
    (found,) = llm.beam_search([PROMPT], BeamSearchParams(1, 8, ignore_eos=True), lora_request=requests[0])
    assert found.sequences[0].tokens == PROMPT + outputs[1].outputs[0].token_ids
    messages = [{"role": "user", "content": "hi"}]
    plain, adapted = llm.chat([messages] * 2, GREEDY, False, [None, requests[0]])
    assert plain.outputs[0].token_ids != adapted.outputs[0].token_ids
    with pytest.raises(RequestError, match="neither a folder"):
        llm.generate("a", lora_request=LoRARequest("x", 9, f"{folder}/absent"))
    with pytest.raises(RequestError, match="needs enable_lora"):
        LLM(folder, **SMALL | dict(enable_lora=False)).generate("a", lora_request=requests[0])


def test_the_async_api_with_more_adapters_than_it_keeps(folder, adapters):
    llm = AsyncLLM(folder, **SMALL)

    async def ask(name):
        path, model = adapters[name]
        outputs = [
            each async for each in llm.generate(PROMPT, GREEDY, lora_request=LoRARequest(name, 1, path))
        ]
        check_output(model, outputs[-1])

    async def ask_all():
        await asyncio.gather(*map(ask, "abcabc"))

    try:
        asyncio.run(ask_all())
    finally:
        llm.shutdown()
