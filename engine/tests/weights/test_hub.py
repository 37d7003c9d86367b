"""Fetching a model by name, from a stand-in for the Hub on loopback and from the cache."""

import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import pytest
from huggingface_hub import constants, snapshot_download
from scripted import write_tokenizer

from paceline import LLM, SamplingParams
from paceline.config import ConfigError

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    """Serves one repository. Its attributes choose how it misbehaves."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name = f"owner/{uuid4().hex}"  # new for each test, so that no process-wide cache knows it
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.is_mirror = False  # a mirror has no API, and gives its errors no code
        self.refusals = {}  # a status and an error code, by file name or "*"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if not path.startswith("/api/"):
            self.send_file(path.split("/", 5)[-1])
        elif hub.is_mirror:
            self.reply(404)
        elif "/tree/" in path:
            files = [
                dict(type="file", path=name, size=len(data), oid="0") for name, data in hub.files.items()
            ]
            self.reply(200, json.dumps(files).encode())
        else:
            self.reply(200, json.dumps(dict(id=hub.name, sha=COMMIT)).encode())

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server
        if refusal := hub.refusals.get(name) or hub.refusals.get("*"):
            self.reply(refusal[0], headers={"X-Error-Code": refusal[1]})
        elif name in hub.files:
            data = hub.files[name]
            self.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": sha1(data).hexdigest()})
        else:
            coded = {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
            self.reply(404, headers={} if hub.is_mirror else coded)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def local(tiny_model, tmp_path_factory):
    folder = Path(shutil.copytree(tiny_model(), tmp_path_factory.mktemp("hub") / "model"))
    write_tokenizer(folder)
    (folder / "tokenizer.model").write_text("a file that is never read")
    return folder


@pytest.fixture
def hub(local, tmp_path, monkeypatch):
    with Hub(local) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = dict(
            ENDPOINT=url,
            HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(tmp_path),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        )
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def generated(model):
    llm = LLM(model=str(model), device="cpu", num_gpu_blocks_override=16, max_num_seqs=2)
    return llm.generate("a b", SamplingParams(max_tokens=4, temperature=0))[0].outputs[0].token_ids


def test_a_mirror_that_lists_no_files(hub, local, tmp_path):
    hub.is_mirror = True
    assert generated(hub.name) == generated(local)
    assert not list(tmp_path.glob("*/snapshots/*/tokenizer.model"))


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "GatedRepo"), "is a gated model: .*HF_TOKEN"),
        ((403, "GatedRepo"), "is a gated model: .*HF_TOKEN"),
        ((401, "RepoNotFound"), "no public model of that name, and a private one needs HF_TOKEN"),
        ((404, "RevisionNotFound"), "has no revision main"),
    ],
)
def test_a_refusal_by_the_hub_is_explained(hub, refusal, message):
    hub.refusals["*"] = refusal
    with pytest.raises(ConfigError, match=message):
        generated(hub.name)


def test_a_file_that_fails_to_download_is_not_taken_to_be_absent(hub):
    hub.refusals["generation_config.json"] = 403, "Forbidden"
    with pytest.raises(ConfigError, match=r"cannot download generation_config\.json"):
        generated(hub.name)


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["offline", "server error", "token revoked"])
def test_the_cache_needs_only_the_files_that_are_read(hub, local, monkeypatch, outage):
    snapshot_download(hub.name, ignore_patterns=["tokenizer.model"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    hub.refusals["*"] = (401, "GatedRepo") if outage == "token revoked" else (503, "Unavailable")
    assert generated(hub.name) == generated(local)


@pytest.mark.slow
def test_what_one_start_fetched_is_enough_offline(hub, monkeypatch, caplog):
    online = generated(hub.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generated(hub.name) == online
    assert "taken to have no" not in caplog.text


def test_offline_a_file_that_is_read_and_known_to_be_missing_is_named(hub, monkeypatch):
    snapshot_download(hub.name, ignore_patterns=["generation_config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"cached copy of .* lacks generation_config\.json"):
        generated(hub.name)
