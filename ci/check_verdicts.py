"""Checks that `bench compare` keeps its promise, by comparing one engine with itself.

    python ci/check_verdicts.py [--engine truth]

Ten quiet runs and ten runs beside a busy process are each compared with a quiet run before them. At most
one of these comparisons may call the engine different. Then a planted 20% slowdown and a vanished row
must both exit 1. Run it on a machine that does nothing else.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

BENCH = [sys.executable, "-m", "paceline_bench"]
TRUTH_SERVER = [sys.executable, "-m", "paceline_bench.calibration.truth_server", "--port", "{port}"]
SLOWDOWN = 1.2
THROTTLE_PERIOD_S = 0.024
MAX_FALSE_ALARMS = 1
VERDICT = re.compile(r"\| (faster|slower|no clear difference|cannot tell)(?:: REGRESSION)? \|")


@dataclass
class Check:
    engine: str
    repeats: int
    folder: Path

    def suite(self, slow: bool) -> dict[str, Any]:
        """Return a suite with two short tests. All but its number of repeats is left to the defaults."""
        engine: dict[str, Any] = {"kind": self.engine}
        if self.engine == "truth":
            factor = SLOWDOWN if slow else 1
            engine = {"kind": "openai", "command": TRUTH_SERVER}
            engine["args"] = {"ttft_ms": 10 * factor, "itl_ms": 1 * factor}
        loads = {"single": (1, 4), "batch": (8, 24)}
        tests = [
            {
                "name": name,
                "type": "serving",
                "concurrency": concurrency,
                "headline": ["output_throughput"],
                "workload": {"input_len": 32, "output_len": 192, "num_prompts": num_prompts},
            }
            for name, (concurrency, num_prompts) in loads.items()
        ]
        return {"model": "random:tiny", "engines": {"it": engine}, "tests": tests, "repeats": self.repeats}

    def run(self, name: str, *options: str, slow: bool = False) -> Path:
        suite, out, log = (self.folder / f"{name}{suffix}" for suffix in (".json", "", ".log"))
        suite.write_text(json.dumps(self.suite(slow)))
        with log.open("w") as output:
            command = [*BENCH, "run", str(suite), "--out", str(out), *options]
            bench = subprocess.Popen(command, stdout=output, stderr=output)
            # The truth server sleeps to deadlines, so its flags slow it down instead.
            if slow and self.engine != "truth":
                throttle_servers(bench)
            bench.wait()
        if not (out / "report.md").exists():
            sys.exit(f"bench run failed:\n{log.read_text()}")
        return out

    def compare(self, old: Path, new: Path) -> tuple[int, list[str]]:
        """Return the exit status of `bench compare`, and its verdict on each headline metric."""
        page = self.folder / f"{new.name}.md"
        command = [*BENCH, "compare", str(old), str(new), "--markdown", str(page)]
        done = subprocess.run(command, capture_output=True, text=True)
        if not page.exists():
            sys.exit(f"bench compare failed:\n{done.stderr}")
        verdicts = VERDICT.findall(page.read_text())
        ratios = re.findall(r"\| ([\d.]+×.*?) as fast", page.read_text())
        print(f"{old.name} -> {new.name}: exit {done.returncode}; {', '.join(verdicts + ratios)}", flush=True)
        return done.returncode, verdicts


def throttle_servers(bench: subprocess.Popen[bytes]) -> None:
    """Slow down whatever server `bench` starts, by pausing its processes for a sixth of the time."""
    pause_s = THROTTLE_PERIOD_S * (1 - 1 / SLOWDOWN)
    while bench.poll() is None:
        processes = _server_processes(bench.pid)
        for _ in range(20):
            began = time.monotonic()
            with contextlib.ExitStack() as stack:
                for process in processes:
                    with contextlib.suppress(psutil.Error):
                        process.suspend()
                        stack.callback(_resume, process)
                time.sleep(pause_s)
            # The pause may have overrun, so the time to run is measured from it.
            time.sleep((time.monotonic() - began) / (SLOWDOWN - 1))


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.resume()


def _server_processes(bench_pid: int) -> list[psutil.Process]:
    """Return what runs below the supervisors that `bench` started."""
    found = []
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(bench_pid).children():
            if any("supervisor" in word for word in child.cmdline()):
                found += child.children(recursive=True)
    return found


@contextlib.contextmanager
def busy_machine() -> Iterator[None]:
    """Keep half of the cores busy."""
    spin = [sys.executable, "-c", "while True: pass"]
    processes = [subprocess.Popen(spin) for _ in range(max(1, (psutil.cpu_count() or 1) // 2))]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engine", default="paceline", help="a kind of server, or truth for the mock")
    parser.add_argument("--rounds", type=int, default=10, help="comparisons, quiet and again busy")
    parser.add_argument("--repeats", type=int, default=3, help="starts of the server in each run")
    parser.add_argument("--out", type=Path, help="a new folder for the runs; by default a temporary one")
    args = parser.parse_args()
    folder = args.out or Path(tempfile.mkdtemp(prefix="verdicts-"))
    folder.mkdir(parents=True, exist_ok=True)
    check, began = Check(args.engine, args.repeats, folder), time.monotonic()

    quiet, results = [check.run("quiet-0")], []
    for number in range(1, args.rounds + 1):
        quiet.append(check.run(f"quiet-{number}"))
        results.append(check.compare(*quiet[-2:]))
    decided = sum(bool(verdicts) and "cannot tell" not in verdicts for _, verdicts in results)
    slow_status, slow_verdicts = check.compare(quiet[-1], check.run("slow", slow=True))
    vanished_status, _ = check.compare(
        quiet[-1], check.run("vanished", "--select", "single", "--set", "repeats=1")
    )
    for number in range(1, args.rounds + 1):
        with busy_machine():
            busy = check.run(f"busy-{number}")
        results.append(check.compare(quiet[number], busy))
    false_alarms = sum(bool(status or {"faster", "slower"} & set(verdicts)) for status, verdicts in results)

    outcomes = {
        f"called different in {false_alarms} of {len(results)} comparisons": false_alarms <= MAX_FALSE_ALARMS,
        # Answering "cannot tell" every time would raise no false alarm either.
        f"a verdict in {decided} of {args.rounds} quiet comparisons": 2 * decided > args.rounds,
        f"a 20% slowdown exits {slow_status}": slow_status == 1 and "slower" in slow_verdicts,
        f"a vanished row exits {vanished_status}": vanished_status == 1,
    }
    for text, passed in outcomes.items():
        print(f"{'passed' if passed else 'FAILED'}: {text}")
    print(f"{time.monotonic() - began:.0f} s; the runs are in {folder}")
    return int(not all(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
