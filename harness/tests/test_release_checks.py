"""The scripts that the release workflow runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ci.check_tag import problems

ROOT = Path(__file__).parents[2]
# Runs the Dockerfile's entry point as a local process, for the few commands that ci/check_image.sh gives.
DOCKER = r"""#!/usr/bin/env bash
cd "$(dirname "$0")"
case $1 in
  run)
    shift 5
    (paceline serve --port 0 $KEY_FLAGS "$@" & echo $! > pid; wait $!; echo $? > status) > log 2>&1 &
    echo container ;;
  port) until grep -o -m1 '127\.0\.0\.1:[0-9]*' log || [[ -e status ]]; do sleep 0.2; done ;;
  inspect)
    if [[ $3 == *ExitCode* ]]; then cat status
    elif [[ -e status ]]; then echo false; else echo true; fi ;;
  exec) cat api-key ;;
  logs) cat log ;;
  stop | rm) [[ -e status ]] || kill "$(cat pid)"; until [[ -e status ]]; do sleep 0.2; done ;;
esac
"""


def test_a_tag_must_agree_with_the_version_the_changelog_and_the_fixtures(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("engine/paceline/version.py", '__version__ = "1.2.0"')
    write("CHANGELOG.md", "# Changelog\n\n## Unreleased\n\n## 1.2.0\n")
    assert len(problems("v1.1.0", tmp_path)) == 3
    write("CHANGELOG.md", "# Changelog\n\n## 1.2.0\n\n## 1.1.0\n")
    write("harness/tests/releases/1.2.0/names.txt", "")
    assert problems("v1.2.0", tmp_path) == []


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("key_flags", "said"), [("--api-key-file api-key", "image serves"), ("", "was not refused")]
)
def test_the_image_check_passes_only_a_server_with_a_key(tmp_path, key_flags, said):
    (docker := tmp_path / "docker").write_text(DOCKER)
    docker.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "KEY_FLAGS": key_flags}
    done = subprocess.run([ROOT / "ci/check_image.sh", "image"], env=env, text=True, capture_output=True)
    assert said in done.stdout + done.stderr
    assert done.returncode == (0 if key_flags else 1)


@pytest.mark.slow
@pytest.mark.nightly
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_quickstart_runs_from_an_install_outside_the_checkout(form):
    subprocess.run(
        [ROOT / "ci/check_install.sh", form], env=os.environ | {"PYTHON": sys.executable}, check=True
    )
