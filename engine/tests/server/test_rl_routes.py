"""The routes for RL, on a real engine, with a trainer that speaks plain torch.distributed."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from http_client import Server
from scripted import threaded_server, wait_until
from tiny_engines import TOLERANCE, start
from tiny_models import reference_logprobs

from paceline import WeightSender
from paceline.config import ConfigError
from paceline.server.routes import RL_ROUTES

KEY = {"Authorization": "Bearer k"}
PROMPT = list(range(10, 50))
LONG = {"prompt": PROMPT, "max_tokens": 400, "ignore_eos": True}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def shared(folder):
    engine = start(folder, enable_sleep_mode=True)
    with threaded_server(engine, folder, server_dev_mode=True, api_key=["k"]) as url:
        yield Server(url, engine)


@pytest.fixture
def rl(shared):
    yield shared
    assert (
        post(shared, "/wake_up")[0] == post(shared, "/collective_rpc", {"method": "reload_weights"})[0] == 200
    )


@pytest.fixture
def policy(reference):
    model = deepcopy(reference)
    for parameter in model.parameters():
        parameter.data *= 1.2
    return model


def post(server, path, body=b""):
    return server.fetch(path, body, KEY)[:2]


def get(server, path):
    return server.fetch(path, headers=KEY)[1]


def error_against(server, model):
    status, body = post(
        server, "/v1/completions", {"prompt": PROMPT, "echo": True, "logprobs": 0, "max_tokens": 0}
    )
    assert status == 200, body
    expected = reference_logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    return (torch.tensor(body["choices"][0]["logprobs"]["token_logprobs"][1:]) - expected).abs().max()


@contextmanager
def real_server(folder, flags):
    command = [sys.executable, "-m", "paceline", "serve", folder, "--port", "0", "--api-key", "k"]
    with subprocess.Popen([*command, *flags.split()], stderr=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stderr:
                print(line, end="")  # shown if the test fails
                if url := re.search(r"http://\S+", line):
                    yield Server(url[0])
                    return
            pytest.fail("the server did not start")
        finally:
            process.terminate()
            print(process.stderr.read())


def describe(pairs):
    names, tensors = zip(*pairs, strict=True)
    shapes = [list(each.shape) for each in tensors]
    return {"update_info": {"names": names, "dtype_names": ["float32"] * len(names), "shapes": shapes}}


def test_the_routes_are_off_by_default_and_behind_the_key(server, rl, start_server):
    exposed = start_server(server_dev_mode=True, host="0.0.0.0")  # a setting only: tests listen on loopback
    for path, route in RL_ROUTES.items():
        statuses = [each.fetch(path, method=route.method)[0] for each in (server, rl, exposed)]
        assert statuses == [404, 401, 403], path


def test_a_sleeping_server_answers_503_and_wakes_as_it_was(rl, reference):
    assert post(rl, "/sleep?level=1") == (200, {"status": "sleeping", "level": 1})
    assert get(rl, "/is_sleeping") == {"is_sleeping": True}
    for stream in (False, True):
        status, body = post(rl, "/v1/completions", LONG | {"stream": stream})
        assert status == 503 and "asleep" in body["error"]["message"]
    assert (rl.fetch("/health")[0], post(rl, "/resume")[0]) == (200, 409)
    assert post(rl, "/wake_up?tags=weights") == (200, {"status": "sleeping", "tags": ["weights"]})
    assert post(rl, "/wake_up?tags=kv_cache&tags=scheduling")[1]["status"] == "awake"
    assert error_against(rl, reference) < TOLERANCE


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", LONG),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True}),
        ("/v1/responses", {"input": "hi", "ignore_eos": True}),
        (
            "/v1/messages",
            {"model": "tiny", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 400},
        ),
    ],
)
def test_every_api_answers_a_request_that_a_pause_aborted(rl, path, body):
    post(rl, "/pause?mode=keep")
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(post, rl, path, body)
        wait_until(lambda: rl.loop.request_ids)
        assert post(rl, "/pause") == (200, {"status": "paused"})
        status, answer = reply.result()
    assert get(rl, "/is_paused") == {"is_paused": True}
    if "choices" in answer:
        assert (status, answer["choices"][0]["finish_reason"]) == (200, "abort")
    else:  # these have no word for it, and must not say that the reply is complete
        assert answer.get("status") != "completed" and answer.get("stop_reason") != "end_turn"


def test_a_folder_replaces_the_weights(rl, policy, tmp_path):
    policy.save_pretrained(tmp_path)
    update = {"update_info": {"weights_path": str(tmp_path), "weight_version": "7"}}
    assert post(rl, "/update_weights", update) == (200, {"message": "Weights updated"})
    assert get(rl, "/weight_info") == {"weight_version": "7"}
    assert error_against(rl, policy) < TOLERANCE


@pytest.mark.slow
@pytest.mark.gpu
def test_a_sender_updates_the_server_again_and_again(rl, policy, reference):
    """With a GPU, gloo carries one model's tensors from there, and the other's from the host."""
    policy.to(DEVICE)
    with WeightSender(rl.url, api_key="k", device="cpu") as sender:
        for model in (policy, reference):
            sender.send(model.named_parameters())
            assert error_against(rl, model) < TOLERANCE
        with pytest.raises(RuntimeError, match="the model has no tensor v_head"):
            sender.send([("v_head", torch.ones(2)), *policy.named_parameters()])
        sender.send(policy.state_dict(), weight_version=3)
        for nothing_to_send in (policy.parameters(), []):
            with pytest.raises(ConfigError, match=r"pairs of name and tensor|no tensors to send"):
                sender.send(nothing_to_send)
    assert error_against(rl, policy) < TOLERANCE
    assert get(rl, "/weight_info") == {"weight_version": "3"}


@pytest.mark.gpu
def test_a_trainer_that_dies_halfway_leaves_a_server_that_refuses(rl, policy, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    listener, pairs = socket.create_server(("127.0.0.1", 0)), list(policy.named_parameters())
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    with ThreadPoolExecutor() as threads:
        joined = threads.submit(
            post, rl, "/init_weight_transfer_engine", {"init_info": info | {"backend": "gloo"}}
        )
        # What `init_method="tcp://..."` makes, but on loopback alone.
        dist.init_process_group(
            "gloo",
            store=dist.PrefixStore("default_pg", store),
            rank=0,
            world_size=2,
            timeout=timedelta(seconds=60),
        )
        try:
            assert joined.result()[0] == post(rl, "/start_weight_update")[0] == 200
            received = threads.submit(post, rl, "/update_weights", describe(pairs))
            for _, tensor in pairs[:9]:
                dist.broadcast(tensor.data, 0)
        finally:
            dist.destroy_process_group()
        status, body = received.result()
    assert status == 409 and f"{pairs[9][0]} did not come from the trainer" in body["error"]["message"]
    status, body = post(rl, "/v1/completions", LONG)
    assert status == 503 and "incomplete" in body["error"]["message"]


@pytest.mark.nightly
def test_every_replica_of_a_real_server_sleeps_and_is_updated(folder, policy, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    replicas = "-dp 2 -asc 2 --data-parallel-routing round_robin --device cpu --dtype float32"
    with real_server(folder, f"{replicas} --enable-sleep-mode --tokens-only") as server:
        assert get(server, "/get_world_size") == {"world_size": 2}
        assert post(server, "/sleep?level=2")[0] == post(server, "/wake_up")[0] == 200
        assert {post(server, "/v1/completions", LONG)[0] for _ in range(6)} == {503}
        with WeightSender(server.url, api_key="k", device="cpu") as sender:
            sender.send(policy.named_parameters())
        assert max(error_against(server, policy) for _ in range(6)) < TOLERANCE
        assert post(server, "/inference/v1/generate", {"token_ids": PROMPT})[0] == 200


@pytest.mark.nightly
def test_a_trainer_updates_the_replica_that_is_left(folder, policy):
    with real_server(folder, "-dp 2 -asc 1 --device cpu --dtype float32 --server-dev-mode") as server:
        (supervisor,) = (each for each in psutil.Process().children() if "-dp" in each.cmdline())
        min(supervisor.children(), key=lambda each: each.pid).kill()  # the engines are forked first
        wait_until(lambda: get(server, "/get_world_size") == {"world_size": 1})
        with WeightSender(server.url, api_key="k", device="cpu", timeout_s=60) as sender:
            sender.send(policy.named_parameters())
        assert error_against(server, policy) < TOLERANCE


@pytest.mark.nightly
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_trainer_updates_a_server_in_another_process(backend, folder, policy, reference):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for the trainer, beside the server's")
    group_device = "cuda:1" if backend == "nccl" else "cpu"
    policy.to(group_device if backend == "nccl" else DEVICE)
    sizes = "--max-num-seqs 8 --max-num-batched-tokens 128 --block-size 16 --num-gpu-blocks-override 256"
    with (
        real_server(folder, f"--server-dev-mode --dtype float32 -asc 1 {sizes}") as server,
        WeightSender(server.url, api_key="k", device=group_device, timeout_s=60) as sender,
    ):
        for model in (policy, reference):
            sender.send(model.named_parameters())
            assert error_against(server, model) < TOLERANCE
            # Only a step that scores no prompt replays a CUDA graph.
            body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
            (found,) = post(server, "/v1/completions", body)[1]["choices"][0]["logprobs"]["token_logprobs"]
            assert abs(found - reference_logprobs(model, PROMPT)[-1].max()) < TOLERANCE


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/sleep?level=5", b"", 400, "level"),
        ("/pause?mode=soon", b"", 400, "mode"),
        ("/wake_up?tags=all", b"", 400, "not 'all'"),
        ("/update_weights", b"\x80\x04K\x01.", 400, "not valid JSON"),
        ("/update_weights", {"update_info": {"weights_path": "/absent/a/b"}}, 400, "/absent/a/b"),
        ("/update_weights", {"update_info": {"weights_path": None}}, 400, "weights_path"),
        ("/update_weights", describe([("a", torch.ones(1))]), 409, "start_weight_update comes first"),
        ("/init_weight_transfer_engine", {"init_info": {}}, 400, "master_address"),
        ("/collective_rpc", {"method": "sleep"}, 400, "method"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(rl, reference, path, body, status, message):
    found, answer = post(rl, path, body)
    assert found == status and message in answer["error"]["message"]
    assert error_against(rl, reference) < TOLERANCE
