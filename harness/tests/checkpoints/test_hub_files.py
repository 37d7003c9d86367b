"""Models named on the hub, against a mirror that serves files by name and nothing else."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from answering_server import TOKENIZER, answering, invoke, write_tokenizer
from huggingface_hub import constants

from paceline_bench.checkpoints.locate import load_vocabulary, model_config
from paceline_bench.errors import BadInput

GATE = "model_name: {}\nlimit: 2\nnum_fewshot: 0\napply_chat_template: true\ntasks:\n"
GATE += "- name: paceline_recall\n  metrics:\n  - name: exact_match,number\n    value: 1\n"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves the returned folder as any model of the owner `open`. Those of the owner `gated` are gated."""
    write_tokenizer(folder := tmp_path / "repository")

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_HEAD(self):
            owner, *_, name = self.path.strip("/").split("/")
            headers, body = {"X-Repo-Commit": "c" * 40}, b""
            if owner != "open":
                status, headers = 401, {"X-Error-Code": "GatedRepo" if owner == "gated" else "RepoNotFound"}
            elif (folder / name).is_file():
                status, body = 200, (folder / name).read_bytes()
                headers["ETag"] = hashlib.sha256(body).hexdigest()
            else:
                status, headers["X-Error-Code"] = 404, "EntryNotFound"
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "message"),
    [("gated/model", "gated/model is gated.*HF_TOKEN"), ("private/model", "check the name, or set HF_TOKEN")],
)
def test_a_model_that_needs_a_token_says_so(mirror, model, message):
    with pytest.raises(BadInput, match=message):
        load_vocabulary(model)
    assert model_config(model) is None  # A running server may still serve it, with another tokenizer.


@pytest.mark.slow
def test_an_accuracy_test_needs_no_listing_and_then_no_network(mirror, tmp_path, monkeypatch):
    (gate := tmp_path / "gate.yaml").write_text(GATE.format("open/chat"))
    with answering() as server:
        for offline in (False, True):
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
            result = invoke("gate", gate, "--engine", server.url, "--out", tmp_path / "out")
            assert result.exit_code == 0, result.output
    assert [body["text"][:6] for body in server.asked] == ["[user]"] * 4


def test_an_older_tokenizer_is_fetched_by_name(mirror):
    (mirror / "tokenizer.json").unlink()
    TOKENIZER.model.save(str(mirror))
    (mirror / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert load_vocabulary("open/older").encode([" a b"])[0].tolist() == TOKENIZER.encode(" a b").ids


def test_a_model_that_is_not_cached_says_so_offline(mirror, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match=r"tokenizer\.json is not cached.*offline"):
        load_vocabulary("open/absent")
