"""The real command with several workers: in local processes, and on a Ray cluster of two nodes."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from paceline import LLM, SamplingParams

pytestmark = pytest.mark.slow

FLAGS = ["--port=0", "--device=cpu", "--dtype=float32", "--served-model-name=tiny"]
# A process of its own, so that it can run on a node. It prints each line of the reply.
CLIENT = """
import sys, urllib.request
request = urllib.request.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
for line in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request):
    print(line.decode().strip(), flush=True)
"""


class Served:
    def __init__(self, folder, *flags, command=lambda *words: words):
        self._command = command
        words = command(sys.executable, "-m", "paceline", "serve", folder, *FLAGS, *flags)
        self.process = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
        log = ""
        while not (found := re.search(r"Serving .* at (\S+)", log)):
            log += (line := self.process.stderr.readline())
            assert line, log
        self._url, self.family = found[1], psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def ask(self, **fields):
        body = json.dumps(dict(prompt="one two", temperature=0, ignore_eos=True) | fields)
        words = self._command(sys.executable, "-c", CLIENT, f"{self._url}/v1/completions", body)
        return subprocess.Popen(words, stdout=subprocess.PIPE, text=True)

    def assert_answers_as_one_process(self, folder):
        asked = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
        (expected,) = LLM(folder, device="cpu", dtype="float32").generate("one two", asked, use_tqdm=False)
        (choice,) = json.loads(self.ask(max_tokens=12, return_token_ids=True).communicate()[0])["choices"]
        assert choice["token_ids"] == list(expected.outputs[0].token_ids)

    def assert_fails_cleanly_without(self, worker, others):
        stream = self.ask(max_tokens=500, n=64, temperature=1, stream=True)
        assert "choices" in stream.stdout.readline()
        os.kill(worker.pid, signal.SIGKILL)
        assert '"error"' in stream.communicate(timeout=10)[0]
        assert self.process.wait(20) == 1
        assert_all_end([*self.family, *others])


def assert_all_end(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while left := list(filter(lives, processes)):
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


def local_workers(served):
    return [each for each in served.family if "forkserver" in " ".join(each.parent().cmdline())]


@pytest.mark.nightly
def test_a_worker_that_dies_while_idle_ends_the_server(folder):
    with Served(folder, "--tensor-parallel-size=2") as served:
        served.assert_answers_as_one_process(folder)
        _, second = local_workers(served)
        second.kill()
        assert served.process.wait(10) == 1
        assert_all_end(served.family)
        assert "worker 1 exited with status -9" in served.process.stderr.read()


def test_workers_end_with_a_killed_server(folder):
    with Served(folder, "--pipeline-parallel-size=2") as served:
        assert len(local_workers(served)) == 2
    assert_all_end(served.family)


@pytest.mark.nightly
def test_ray_serves_one_model_across_two_nodes_until_a_worker_dies(folder, ray_cluster):
    flags = "--tensor-parallel-size=2", "--distributed-executor-backend=ray"
    with Served(folder, *flags, command=ray_cluster.head.command) as served:
        (near,), (far,) = (
            [each for each in map(psutil.Process, node.pids()) if "RayWorker" in " ".join(each.cmdline())]
            for node in (ray_cluster.head, ray_cluster.worker)
        )
        served.assert_answers_as_one_process(folder)
        served.assert_fails_cleanly_without(far, [near])
