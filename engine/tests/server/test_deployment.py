"""The image's command line and the Helm chart."""

import base64
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import scripted
import yaml
from http_client import Server

from paceline.config import EngineConfig
from paceline.frontend.settings import FrontendConfig
from paceline.server.flags import read_flags
from paceline.server.settings import ServerConfig

ROOT = Path(__file__).parents[3]
DOCKERFILE = (ROOT / "ci/Dockerfile").read_text()
ENTRYPOINT = json.loads(DOCKERFILE.partition("\nENTRYPOINT")[2])
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")


def render_chart(*values):
    """Return the chart's objects by kind."""
    text = subprocess.check_output(["helm", "template", "chat", ROOT / "ci/helm", *values])
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


@pytest.mark.slow
def test_the_image_serves_only_with_the_key_that_it_makes(scripted_folder, tmp_path):
    words = [word.replace("/cache", str(tmp_path)) for word in ENTRYPOINT[1:]]
    command = [sys.executable, scripted.__file__, *words, scripted_folder, "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "Serving" not in log and (line := process.stderr.readline()):
                log += line
            server = Server(re.search(r"http://\S+", log)[0])
            assert (server.fetch("/v1/models")[0], server.fetch("/health")[0]) == (401, 200)
            key = (tmp_path / "api-key").read_text().strip()
            assert server.client.with_options(api_key=key).models.list().data
            assert key not in log and str(tmp_path / "api-key") in log
        finally:
            process.terminate()


@needs_helm
def test_the_chart_makes_a_key_which_the_users_secret_overrides():
    keys = set()
    for values, overrides in [([], []), (["--set", "secret=mine"], ["mine"])]:
        chart = render_chart(*values)
        keys.add(base64.b64decode(chart["Secret"]["data"]["VLLM_API_KEY"]))
        (container,) = chart["Deployment"]["spec"]["template"]["spec"]["containers"]
        sources = [source["secretRef"]["name"] for source in container["envFrom"]]
        assert sources == [chart["Secret"]["metadata"]["name"], *overrides]  # the last source wins
    assert len(keys) == 2 and min(map(len, keys)) >= 32


@needs_helm
def test_the_chart_and_the_image_give_the_server_flags_and_probes_that_it_has():
    subprocess.run(["helm", "lint", "--strict", ROOT / "ci/helm"], check=True)
    chart = render_chart(
        "--set", "port=9000,cacheClaim=disk", "--set-json", 'args=["--max-model-len",1048576]'
    )
    pod = chart["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert chart["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    for probe in ("startup", "readiness", "liveness"):
        assert container[f"{probe}Probe"]["httpGet"] == {"path": "/health", "port": "http"}
    _, command, *words = ENTRYPOINT + container["args"]
    engine, _, server = read_flags(command, words, EngineConfig, FrontendConfig, ServerConfig)
    assert (server.host, engine.max_model_len) == ("0.0.0.0", 1048576)
    assert container["ports"] == [{"name": "http", "containerPort": server.port}]
    copied = [
        name for line in DOCKERFILE.splitlines() if line.startswith("COPY") for name in line.split()[1:-1]
    ]
    assert all((ROOT / name).exists() for name in copied)
