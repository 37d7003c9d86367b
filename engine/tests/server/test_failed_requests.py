"""A request that fails inside the engine is an error for its caller, and for nobody else."""

import json
import signal
import subprocess
import sys

import openai
import pytest
import scripted
from scripted import FAIL, FAILURE, wait_until


def test_a_failure_is_an_http_error_and_a_streams_last_event(server):
    server.loop.stall_after = 2
    neighbour = server.client.completions.create(model="tiny", prompt="hi", max_tokens=4, stream=True)
    with pytest.raises(openai.InternalServerError, match=FAILURE):
        server.complete([[9], [FAIL]])
    with pytest.raises(openai.APIError, match=FAILURE):
        server.stream([FAIL])
    wait_until(lambda: len(server.loop.open) == 1)  # the failed request's other prompt is aborted
    server.loop.stall_after = None
    assert "".join(chunk.choices[0].text for chunk in neighbour) == "abcd"
    assert 'finished_reason="error",model_name="tiny"} 2.0' in server.fetch("/metrics")[1]


@pytest.fixture
def output_file(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("earlier results\n")
    return path


@pytest.fixture
def batch_command(scripted_folder, output_file):
    def command(*bodies):
        source = output_file.with_name("in.jsonl")
        lines = [{"custom_id": "a", "url": "/v1/completions", "body": body} for body in bodies]
        source.write_text("\n".join(map(json.dumps, lines)))
        flags = ["-i", source, "-o", output_file, "--max-model-len", "100k"]
        return [sys.executable, scripted.__file__, "run-batch", scripted_folder, *flags]

    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bodies", "statuses"),
    [([{"prompt": "hi", "n": 0}] * 2, [400, 400]), ([{"prompt": "hi"}, {"prompt": [FAIL]}], [200, 500])],
    ids=["all refused", "one failed"],
)
def test_a_batch_that_failed_exits_with_1(batch_command, output_file, bodies, statuses):
    output_file.chmod(0o600)
    assert subprocess.run(batch_command(*bodies)).returncode == 1
    lines = list(map(json.loads, output_file.read_text().splitlines()))
    assert [line["response"]["status_code"] for line in lines] == statuses
    assert lines[-1]["error"]["message"] and output_file.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_an_interrupted_batch_keeps_the_earlier_output_and_its_own(batch_command, output_file):
    # The first reply overflows the file's buffer, and the second would take minutes.
    command = batch_command({"prompt": "x" * 20_000, "echo": True}, {"prompt": "hi", "max_tokens": 90_000})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: any(path.stat().st_size > 20_000 for path in output_file.parent.glob("out*")))
        finally:
            process.send_signal(signal.SIGINT)
        log = process.stderr.read()
    assert (process.returncode, output_file.read_text()[:99]) == (130, "earlier results\n")
    (partial,) = output_file.parent.glob("*.partial")
    assert json.loads(partial.read_text())["response"]["status_code"] == 200
    assert partial.name in log
