import asyncio
import http.server
import io
import json
import logging
import socket
import ssl
import threading
from time import monotonic, sleep

import msgspec
import openai
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from scripted import abort_after, wait_until

from paceline.frontend.input_processor import InputProcessor
from paceline.messages import EngineInfo, EngineStats
from paceline.server import terminal
from paceline.server.metrics import Metrics, shared_cells
from paceline.server.routes import ROUTES


def metrics(server):
    families = text_string_to_metric_families(server.fetch("/metrics")[1])
    return {
        (
            sample.name.removeprefix("vllm:"),
            sample.labels.get("finished_reason") or sample.labels.get("le"),
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.labels["model_name"] == "tiny"
    }


def test_metrics(start_server):
    server = start_server()
    server.complete([9] * 5, max_tokens=4, n=2)
    server.stream([9] * 3, stop="b")
    values = metrics(server)
    expected = {
        ("prompt_tokens_total", None): 13,
        ("generation_tokens_total", None): 10,
        ("request_success_total", "length"): 2,
        ("request_success_total", "stop"): 1,
        ("time_to_first_token_seconds_count", None): 3,
        ("inter_token_latency_seconds_bucket", "+Inf"): 7,
        ("request_prompt_tokens_bucket", "2.0"): 0,
        ("request_prompt_tokens_bucket", "5.0"): 3,
        ("request_generation_tokens_sum", None): 10,
        ("num_requests_running", None): 0,
    }
    assert {key: values[key] for key in expected} == expected


def test_tokens_of_one_step_have_no_latency_between_them(start_server):
    server = start_server()
    server.loop.per_step = 4  # as with three accepted drafts
    server.complete(max_tokens=12)
    values = metrics(server)
    assert values["generation_tokens_total", None] == 12
    assert values["inter_token_latency_seconds_count", None] == 2


def test_each_finished_prompt_counts_as_a_request(start_server):
    server = start_server(server_dev_mode=True)
    server.complete([[9], [10], [11]], max_tokens=4, n=2)
    abort_after(server, 1, server.complete)
    values = metrics(server)
    assert [values[f"request_params_n_{part}", None] for part in ("count", "sum")] == [3, 6]
    assert values["request_max_num_generation_tokens_sum", None] == 12


def test_preparing_a_prompt_counts_in_latency_but_not_in_queue_time(start_server, monkeypatch):
    server, admit, times = start_server(), InputProcessor.admit, []

    def slow_admit(*arguments, **keywords):
        times.append(monotonic())
        sleep(0.05)
        times.append(monotonic())
        return admit(*arguments, **keywords)

    def timed_step(step=server.loop.step):
        output = step()
        for id, started in output.started.items():
            output.started[id] = msgspec.structs.replace(started, scheduled_at=monotonic())
        return output

    monkeypatch.setattr(InputProcessor, "admit", slow_admit)
    monkeypatch.setattr(server.loop, "step", timed_step)
    server.complete(max_tokens=1)
    values = metrics(server)
    first_token, queue, prefill = (
        values[f"{name}_seconds_sum", None]
        for name in ("time_to_first_token", "request_queue_time", "request_prefill_time")
    )
    assert queue >= 0 and first_token - queue - prefill >= times[1] - times[0]


def test_streams_go_on_during_a_scrape_which_shows_one_moment():
    counts = Metrics(shared_cells(1), 0)

    async def scrape_while_streaming():
        info, stats = EngineInfo("cpu", "float32", 8, 8, 8), EngineStats(*[0] * 8)
        scrape = asyncio.create_task(counts.page("tiny", info, stats))
        while not scrape.done():
            counts.stepped(1.0, [0.0])
            await asyncio.sleep(0)
        return list(text_string_to_metric_families(scrape.result()))

    families = asyncio.run(scrape_while_streaming())
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["vllm:generation_tokens_total"] == values["vllm:inter_token_latency_seconds_count"] == 1
    assert counts.total("generation_tokens") >= len(families)


def test_the_periodic_log(start_server, caplog):
    with caplog.at_level(logging.INFO, "paceline"):
        start_server(log_stats_interval=0.01).complete()
        wait_until(lambda: any("Running 0, waiting 0" in message for message in caplog.messages))


def test_the_key_guards_every_route_but_health(start_server):
    server = start_server(api_key=["one", "two"])
    for path, route in ROUTES.items():
        for header in ({}, {"Authorization": "Bearer on"}, {"Authorization": "Basic one"}):
            assert server.fetch(path, headers=header, method=route.method)[0] == (
                200 if path == "/health" else 401
            )
    with pytest.raises(openai.AuthenticationError):
        server.complete()
    assert server.client.with_options(api_key="two").models.list().data


def test_cors_is_off_by_default(server, start_server):
    origin = {"Origin": "https://app.example"}
    assert server.fetch("/v1/models", headers=origin)[2]["access-control-allow-origin"] is None
    opened = start_server(allowed_origins=[origin["Origin"]], api_key=["k"])
    asking = origin | {"Access-Control-Request-Method": "POST"}
    status, _, headers = opened.fetch("/v1/completions", headers=asking, method="OPTIONS")
    assert (status, headers["access-control-allow-origin"]) == (200, origin["Origin"])


def test_tls(start_server, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.configure_trust(trusting)
    server = start_server(ssl_certfile=str(tmp_path / "server.pem"))
    with openai.DefaultHttpxClient(verify=trusting) as connection:
        assert server.client.with_options(http_client=connection).models.list().data[0].id == "tiny"


def test_request_ids(server):
    _, body, headers = server.fetch("/v1/completions", {"prompt": "hi"}, {"X-Request-Id": "mine-1"})
    assert (body["id"], headers["x-request-id"]) == ("cmpl-mine-1", "mine-1")
    _, body, headers = server.fetch("/v1/completions", {"prompt": "hi"}, {"X-Request-Id": "a b;<c>"})
    assert body["id"] == f"cmpl-{headers['x-request-id']}" != "cmpl-a b;<c>"
    assert {chunk.id for chunk in server.stream(request_id='"\0"')} == {'cmpl-"\0"'}


def test_limits_on_body_and_queue(start_server):
    server = start_server(max_body_bytes=1000, max_open_sequences=3)
    assert server.fetch("/v1/completions", {"prompt": "x" * 1000})[0] == 413
    with pytest.raises(openai.APIStatusError, match="413"):  # with no declared length
        server.client.post("/completions", cast_to=str, content=iter([b" " * 600] * 2))
    server.loop.stall_after = 1
    stream = server.client.completions.create(model="tiny", prompt="hi", n=2, stream=True)
    with pytest.raises(openai.RateLimitError):
        server.complete(n=2)
    server.loop.stall_after = None
    list(stream)
    assert len(server.complete(n=3).choices) == 3


def test_a_body_that_is_cut_short_starts_nothing(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(b'POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"prompt": [9]}')
        server.complete([10])
        connection.shutdown(socket.SHUT_WR)
        assert not connection.recv(1)
    server.complete([11])
    assert [request.prompt for request in server.loop.added] == [[10], [11]]


def test_the_limit_on_prompt_tokens_counts_every_choice(start_server):
    with pytest.raises(openai.BadRequestError, match="4194304"):
        start_server(context=8192).complete([9] * 5000, n=1000)


def test_a_reader_that_falls_behind_gets_its_tokens_in_fewer_chunks(start_server):
    # A long name makes each chunk large: one for each token would come to 100 MB.
    server, tokens = start_server(context=10_000, served_model_name=["x" * 100_000]), 1000
    server.loop.step_seconds = 0.0001
    body = json.dumps({"prompt": "hi", "max_tokens": tokens, "stream": True}).encode()
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        head = b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        wait_until(lambda: server.loop.added and not server.loop.busy)
        lines = [line for line in connection.makefile("rb") if line.startswith(b"data: {")]
    assert sum(len(json.loads(line[6:])["choices"][0]["text"]) for line in lines) == tokens
    assert len(lines) < tokens / 4


def test_traces(start_server, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            self.send_response(200)
            self.end_headers()
            spans.extend(export.resource_spans[0].scope_spans[0].spans)

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        server = start_server(otlp_traces_endpoint=f"http://127.0.0.1:{collector.server_port}/v1/traces")
        server.fetch("/v1/completions", {"prompt": "hi"}, {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
        wait_until(lambda: spans)
    attributes = {entry.key: entry.value.int_value for entry in spans[0].attributes}
    assert (spans[0].trace_id.hex(), attributes["gen_ai.usage.completion_tokens"]) == ("ab" * 16, 16)


def test_tokenize_and_detokenize(server):
    def post(path, **body):
        return server.client.post(server.url + path, cast_to=object, body=body)

    reply = post("/tokenize", prompt="a b", return_token_strs=True)
    assert (reply["count"], reply["token_strs"]) == (4, ["<s>", "a", "Ġ", "b"])
    assert post("/detokenize", tokens=reply["tokens"]) == {"prompt": "<s>a b"}
    tokens = post("/tokenize", messages=[{"role": "user", "content": "hi"}])["tokens"]
    assert tokens == server.chat("hi", return_token_ids=True, max_tokens=1).prompt_token_ids
    with pytest.raises(openai.BadRequestError, match="512"):
        post("/detokenize", tokens=[512])


def test_template_variables_and_a_trusted_template(start_server):
    server = start_server(trust_request_chat_template=True, default_chat_template_kwargs={"greeting": "yo "})
    server.chat(max_tokens=1, chat_template_kwargs={"greeting": None})
    server.chat(max_tokens=1, chat_template="{{ greeting }}!", chat_template_kwargs={"greeting": "hey"})
    assert [server.tokenizer.decode(request.prompt) for request in server.loop.added] == [
        "yo u:hi;a:",
        "hey!",
    ]


def test_terminal_chat_keeps_the_conversation(server, monkeypatch, capsys):
    server.say("ok</s>")
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    assert terminal.chat(["--url", f"{server.url}/v1", "--system-prompt", "be"]) == 0
    assert capsys.readouterr().out == "> ok\n> ok\n> "
    assert server.tokenizer.decode(server.loop.added[-1].prompt) == "s:be;u:one;a:ok;u:two;a:"
    assert terminal.chat(["--url", f"{server.url}/v1", "--model-name", "other", "-q", "hi"]) == 1
    assert "does not exist. This server has 'tiny'" in capsys.readouterr().err


@pytest.mark.parametrize("base", ["", "/v1/v1"])
def test_a_wrong_base_url_is_named_as_the_cause(server, base):
    with pytest.raises(openai.NotFoundError, match="Check the base URL: there is '/v1/models'"):
        openai.OpenAI(base_url=server.url + base, api_key="none").models.list()
