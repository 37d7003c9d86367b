"""An in-process OpenAI-style server whose answers a test scripts, and `invoke`, which calls `bench`."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from typer.testing import CliRunner

from paceline_bench.checkpoints.shapes import word_tokenizer
from paceline_bench.cli import build_app

TOKENIZER = word_tokenizer(2048)


class Listener(ThreadingHTTPServer):
    request_queue_size = 128


class ScriptedHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", len(text.encode()))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": "scripted"}]}))


@contextmanager
def listening(handler):
    """Serve on loopback. The server has a `url`, and `asked` for the handler to fill."""
    with Listener(("127.0.0.1", 0), handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def invoke(*words):
    """Run `bench` in this process. `BadInput` is raised, since only `cli.main` turns it into status 2."""
    return CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False)


def write_tokenizer(folder):
    folder.mkdir(exist_ok=True)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def recall(prompt):
    """Return the right answer to a question of `paceline_recall`."""
    thing = re.findall(r"Remember: the code of the (\w+) is", prompt)[-1]
    return " " + re.findall(rf"The code of the {thing} is (\d+)", prompt)[-1] + "."


def answering(answer=recall, count=lambda tokens: tokens):
    """Start a server. Its `asked` lists the bodies of the requests that it got.

    `answer` maps a prompt's text to the reply's text, to the fields of the reply's choice, or to an HTTP
    status. `count` maps a prompt's true length to the one that the server reports.
    """

    class Handler(ScriptedHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            prompt = body["prompt"] if "prompt" in body else str(body["messages"])
            ids = prompt if isinstance(prompt, list) else TOKENIZER.encode(prompt).ids
            usage = {"prompt_tokens": len(ids), "completion_tokens": 1}
            if body.get("stream"):  # the harness's readiness and capability probes
                choice = {"text": "a", "delta": {"content": "a"}, "finish_reason": "length"}
                return self.send(
                    200, f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\ndata: [DONE]\n\n"
                )
            self.server.asked.append(body | {"text": TOKENIZER.decode(ids, False)})
            reply = "" if body.get("echo") else answer(TOKENIZER.decode(ids, False))
            if isinstance(reply, int):
                return self.send(reply, json.dumps({"error": {"message": "no"}}))
            fields = reply if isinstance(reply, dict) else {"text": reply, "message": {"content": reply}}
            usage["prompt_tokens"] = count(len(ids))
            self.send(200, json.dumps({"choices": [{"finish_reason": "stop"} | fields], "usage": usage}))

    return listening(Handler)
