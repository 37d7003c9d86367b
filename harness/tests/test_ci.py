import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import busy_machine
import pytest

from paceline_bench.calibration.rig import rig
from paceline_bench.client.pool import ClientPool
from paceline_bench.suite_reader import read_suite

ROOT = Path(__file__).parents[2]


def test_the_wheel_check_names_what_made_it_large(tmp_path):
    def check(*options):
        command = [sys.executable, ROOT / "ci/check_wheel_size.py", tmp_path, *options]
        return subprocess.run(command, capture_output=True, text=True)

    assert check().returncode == 2
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr("weights.bin", bytes(2**20))
    assert check().returncode == 0
    assert (large := check("--max-mib", "0.5")).returncode == 1 and "weights.bin" in large.stdout


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_the_workflows_pass_actionlint():
    subprocess.run(["actionlint", *ROOT.glob(".github/workflows/*.yml")], check=True, cwd=ROOT)


def test_the_nightly_suite_has_the_repeats_that_a_verdict_needs():
    assert read_suite(ROOT / "ci/nightly.json").repeats >= 5


@pytest.mark.slow
@pytest.mark.nightly
@busy_machine.best_of_three
def test_the_nightly_script_catches_a_slowdown_of_the_mock_and_passes_a_rerun(tmp_path):
    tmp_path = Path(tempfile.mkdtemp(dir=tmp_path))  # Each try has its own history.
    bench = tmp_path / "bench"
    bench.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, busy_machine.__file__])} "$@"\n')
    bench.chmod(0o755)

    def night(ttft_ms):
        # The mock sleeps, and for long, so that a busy machine moves its timings by little.
        workload = {"num_prompts": 5, "input_len": 8, "output_len": 2}
        test = {
            "name": "t",
            "type": "serving",
            "workload": workload,
            "warmup": 0,
            "headline": ["median_e2el_ms"],
        }
        with rig(ClientPool(), ttft_ms=ttft_ms) as mock:
            engines = {"mock": {"kind": "openai", "url": mock.running.server.url}}
            suite = {"model": "random:tiny", "engines": engines, "tests": [test], "repeats": 5}
            (path := tmp_path / "suite.json").write_text(json.dumps(suite))
            command = [ROOT / "ci/nightly.sh", path, tmp_path / "past runs", site]
            done = subprocess.run(command, env=os.environ | {"BENCH": str(bench)})
        return done.returncode, (site / "summary.md").read_text()

    site = tmp_path / "site"
    (first, _), (again, unchanged), (slower, said) = night(600), night(600), night(690)
    assert (first, again, slower) == (0, 0, 1)
    assert "None of 1 headline metrics regressed" in unchanged and "slower: REGRESSION" in said
    page = (site / "index.html").read_text()
    assert all(
        words in page for words in ("3 runs", "1 of 1 series regressed", "Accepted baseline", "Timings")
    )
    assert page == (site / "history.html").read_text()


@pytest.mark.slow
def test_the_nightly_stays_red_until_a_regression_is_mended_or_accepted(tmp_path):
    """A stand-in for `bench` stores the night's speed, and fails a comparison if that fell by over 3."""
    (bench := tmp_path / "bench").write_text(
        """#!/bin/sh
        case $1 in
          run) mkdir -p "$4"; for file in speed report.html report.md; do echo $SPEED > "$4/$file"; done
               echo "$REMARK" > "$4/summary.json";;
          compare) case "$*" in *--strict*) [ -z "$EDITED" ] || exit 1;; esac
               [ -n "$EDITED" ] && exit 0
               [ -s "$2/speed" ] && [ $(($(cat "$3/speed") + 3)) -ge $(cat "$2/speed") ];;
        esac"""
    )
    (date := tmp_path / "date").write_text("#!/bin/sh\necho $NIGHT")
    for script in (bench, date):
        script.chmod(0o755)
    nights = itertools.count(10)

    def night(speed, **more):
        env = {"BENCH": str(bench), "SPEED": str(speed), "NIGHT": str(next(nights))} | more
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        command = [ROOT / "ci/nightly.sh", "suite", tmp_path / "history", tmp_path / "site"]
        return subprocess.run(command, env=env).returncode

    assert [night(100), night(80), night(80), night(100)] == [0, 1, 1, 0]
    assert [night(80), night(80, ACCEPT="1"), night(80)] == [1, 0, 0]
    assert [night(60), night(60, EDITED="1"), night(80), night(80, EDITED="1")] == [1, 1, 0, 0]
    assert [night(78), night(76)] == [0, 1], "small steps add up against the accepted run"
    assert [night(120), night(100)] == [0, 1], "a gain is kept"
    assert [night(200, REMARK='"code": "machine_busy"'), night(120)] == [0, 0]
