"""Models in a real MinIO on loopback, reached through a proxy that counts bytes and cuts connections."""

import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from http_client import OPENER
from safetensors.torch import load_file
from scripted import wait_until
from tiny_adapters import write_adapter
from tiny_checkpoints import QUANTIZED, config_of, logprob_error, prompt_logprobs, write_tensorizer_file
from tiny_engines import TOLERANCE, zero_weights
from tiny_models import greedy, run

from paceline import LLM, LoRARequest, SamplingParams
from paceline.config import ConfigError, EngineConfig
from paceline.core.control import EngineControl
from paceline.engine import start_engine
from paceline.weights import bucket
from paceline.weights.loader import stored_tensors
from paceline_kernels.cpu import library

boto3 = pytest.importorskip("boto3")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("minio"), reason="needs minio")]
KEY, SECRET = "paceline-test", "paceline-test-secret"
SMALL = dict(max_num_seqs=2, max_num_batched_tokens=32, num_gpu_blocks_override=64)
TWO_RANKS = dict(tensor_parallel_size=2, distributed_backend="gloo", enforce_eager=True)


class Proxy(socketserver.ThreadingTCPServer):
    """`cuts` says how many more responses with a long body are cut in the middle of it."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.cuts, self.sent, self.lock = port, 0, 0, threading.Lock()


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with socket.create_connection(("127.0.0.1", proxy.upstream)) as store:
            while True:
                ready, *_ = select.select([client, store], [], [])[0]
                if not (data := ready.recv(1 << 20)):
                    return
                if ready is store:
                    with proxy.lock:
                        proxy.sent += len(data)
                        is_cut = proxy.cuts > 0 and len(data) > 20_000
                        proxy.cuts -= is_cut
                    if is_cut:
                        return client.sendall(data[:10_000])
                (client if ready is store else store).sendall(data)


def answer(engine):
    (reply,) = run(engine, greedy([list(range(20))], 4, logprobs=0))
    return reply["tokens"], [entry.logprob for entry in reply["logprobs"]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """A client of the store itself, and the proxy in front of it."""
    folder, port = tmp_path_factory.mktemp("minio"), free_port()
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    environment |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]

    library.available()  # loaded before the cache moves, so that it is not compiled again

    def is_ready():
        with suppress(OSError):
            return OPENER.open(f"http://127.0.0.1:{port}/minio/health/cluster").status == 200

    with (
        subprocess.Popen(command, env=environment) as process,
        Proxy(port) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
            "no_proxy": "127.0.0.1",
            "XDG_CACHE_HOME": str(folder),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        try:
            wait_until(is_ready)
            client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
            client.create_bucket(Bucket="models")
            yield client, proxy
        finally:
            proxy.shutdown()
            process.kill()


@pytest.fixture
def store(minio, monkeypatch, tmp_path):
    """Uploads a folder under a prefix of the test's own."""
    client, proxy = minio
    proxy.cuts = proxy.sent = 0
    monkeypatch.setattr(bucket, "FIRST_DELAY_SECONDS", 0.001)
    prefix = tmp_path.name

    def upload(folder):
        for path in Path(folder).iterdir():
            client.put_object(Bucket="models", Key=f"{prefix}/{path.name}", Body=path.read_bytes())
        return f"s3://models/{prefix}"

    return SimpleNamespace(upload=upload, client=client, proxy=proxy, prefix=prefix)


@pytest.mark.gpu
def test_a_model_streams_through_cut_connections_and_leaves_no_weights_on_disk(store, folder, caplog):
    url, params = store.upload(folder), SamplingParams(temperature=0, logprobs=0)
    store.proxy.cuts = 4
    streamed, local = (
        LLM(model, load_format="runai_streamer", **SMALL).generate("one", params, use_tqdm=False)[0].outputs
        for model in (url + "/", folder)
    )
    assert streamed == local
    assert store.proxy.cuts == 0 and caplog.text.count("is tried again") == 4
    kept = bucket.fetch_small_files(url, ["config.json"])
    assert (kept / "tokenizer.json").exists() and not list(kept.glob("*.safetensors"))


@pytest.mark.nightly
@pytest.mark.gpu
def test_an_update_and_an_adapter_come_from_a_bucket(store, folder, reference, tmp_path):
    write_adapter(tmp_path, reference, rank=4)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    url, params = store.upload(tmp_path), SamplingParams(temperature=0, logprobs=0)
    llm = LLM(folder, dtype="float32", load_format="dummy", enable_lora=True, **SMALL)
    replies = []
    for id, place in enumerate((url, str(tmp_path)), 1):
        llm.update_weights(place)
        adapter = LoRARequest(place, id, place)
        replies.append(llm.generate("one", params, use_tqdm=False, lora_request=adapter)[0].outputs)
    assert replies[0] == replies[1]


def test_retries_are_bounded(store, tiny_model, caplog):
    tensors = stored_tensors(EngineConfig(model=store.upload(tiny_model())))
    store.proxy.cuts = 1000
    for _ in range(2):  # the second fails at once
        with pytest.raises(ConfigError, match=r"cannot read s3://models/.*\.safetensors in 5 attempts"):
            tensors["lm_head.weight"]()
    assert store.proxy.cuts == 1000 - bucket.MAX_ATTEMPTS


def test_a_missing_truncated_or_replaced_shard_is_named(store, tiny_model):
    config, shard = (
        EngineConfig(model=store.upload(tiny_model())),
        max(Path(tiny_model()).glob("*.safetensors")),
    )
    tensors, place = stored_tensors(config), dict(Bucket="models", Key=f"{store.prefix}/{shard.name}")
    store.client.put_object(**place, Body=shard.read_bytes()[:-1])
    with pytest.raises(ConfigError, match=f"{shard.name}: it was replaced while it was being read"):
        tensors[min(load_file(shard))]()
    for content, cause in (
        (shard.read_bytes()[:-1], "is truncated"),
        (b"", "is empty"),
        (b"<html>", "is truncated or"),
    ):
        store.client.put_object(**place, Body=content)
        with pytest.raises(ConfigError, match=f"{shard.name}: it {cause}"):
            stored_tensors(config)
    store.client.delete_object(**place)
    with pytest.raises(ConfigError, match=f"^{config.model}/{shard.name} does not exist"):
        stored_tensors(config)


def test_a_wrong_path_or_key_is_explained_at_once(store, monkeypatch, caplog):
    for url, message in (
        ("s3://models/absent", "s3://models/absent/config.json does not exist"),
        ("s3://absent/model", "NoSuchBucket"),
        ("s3://a b/model", "Invalid bucket name"),
    ):
        with pytest.raises(ConfigError, match=message):
            LLM(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(ConfigError, match="SignatureDoesNotMatch") as raised:
        LLM("s3://models/any")
    assert "not-the-secret" not in str(raised.value) and "tried again" not in caplog.text


@pytest.mark.gpu
def test_a_quantised_checkpoint_streams_at_the_start_and_in_an_update(store):
    """On Hopper its matrices are repacked, and the update must land where the CUDA graphs read them."""
    local = config_of(QUANTIZED / "awq-experts", max_num_batched_tokens=32, enable_prefix_caching=False)
    engine = start_engine(replace(local, model=store.upload(local.model)))
    control, expected = EngineControl(engine), answer(start_engine(local))
    assert answer(control) == expected
    zero_weights(engine)
    assert answer(control) != expected
    control.update_from_checkpoint(None).result()
    assert answer(control) == expected


@pytest.mark.nightly
@pytest.mark.gpu
def test_two_ranks_read_the_model_once_between_them(store, tiny_model):
    folder = tiny_model("mixtral", intermediate_size=1024)
    assert logprob_error(store.upload(folder), folder, **TWO_RANKS) < TOLERANCE
    size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
    assert size < store.proxy.sent < 1.05 * size


@pytest.mark.nightly
def test_the_ranks_of_a_later_engine_use_the_endpoint_that_is_set_then(store, tiny_model, monkeypatch):
    folder, url = tiny_model(), store.upload(tiny_model())
    assert logprob_error(url, folder, **TWO_RANKS) < TOLERANCE
    store.proxy.sent = 0
    with Proxy(store.proxy.upstream) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{other.server_address[1]}")
        try:
            assert logprob_error(url, folder, **TWO_RANKS) < TOLERANCE
        finally:
            other.shutdown()
    assert store.proxy.sent == 0 < other.sent


@pytest.mark.nightly
@pytest.mark.gpu
def test_a_tensorizer_file_streams(store, tiny_model, tmp_path):
    write_tensorizer_file(tiny_model(), tmp_path)
    assert logprob_error(store.upload(tmp_path), tiny_model(), load_format="tensorizer") < TOLERANCE


@pytest.mark.nightly
@pytest.mark.gpu
def test_two_ranks_share_a_quantised_checkpoint(store):
    local = config_of(QUANTIZED / "awq-experts", dtype="float32", max_num_batched_tokens=32)
    streamed = replace(local, model=store.upload(local.model), **TWO_RANKS)
    found, expected = (prompt_logprobs(config, list(range(20))) for config in (streamed, local))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
