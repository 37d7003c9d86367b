"""Soak `paceline serve` on a tiny cache. Exits with 1 if any check fails."""

import argparse
import asyncio
import json
import resource
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

from ci.soak.checkpoints import HYBRID, write_checkpoints
from ci.soak.replies import Check
from ci.soak.rounds import Report, Soak
from ci.soak.server import FEATURES, PACELINE, running, serve_arguments
from paceline_bench.checkpoints.shapes import SHAPES
from paceline_bench.runner.provenance import commit, hardware


def read_options(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m ci.soak", description=__doc__)
    parser.add_argument("--model", default=HYBRID, choices=[HYBRID, *(f"random:{shape}" for shape in SHAPES)])
    parser.add_argument("--minutes", type=float, default=20, help="of mixed traffic (default: 20)")
    parser.add_argument("--rounds", type=int, default=20, help="memory is measured after each (default: 20)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=120, help="seconds that make a hang (default: 120)")
    parser.add_argument("--without", nargs="+", default=[], choices=FEATURES)
    parser.add_argument("--pooling", action="store_true", help="serve the model as one that embeds")
    parser.add_argument("--json", type=Path, help="where to write the report")
    parser.add_argument("flags", nargs="*", help="after --, more flags for paceline serve")
    return parser.parse_args(words)


def soak(options: argparse.Namespace, paceline: Sequence[str] = PACELINE) -> Report:
    features = set() if options.pooling else {"generation", *FEATURES}.difference(options.without)
    report = Report()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))  # the usual limit, which the server must raise
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = write_checkpoints(options.model, features, Path(folder))
        words, log = serve_arguments(checkpoints, features), Path(folder, "server.log")
        with running([*paceline, "serve", *words, *options.flags], log) as server:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240), hard))
            run = Soak(server, report, options.seed, features, checkpoints, options.patience)
            asyncio.run(run.run(60 * options.minutes, options.rounds))
        text = log.read_text(errors="replace")
    if (at := text.find("Traceback")) >= 0:
        report.faults["errors"].insert(0, f"in the server's log: {text[at : at + 4000]}")
    if status := server.process.returncode:
        report.faults["exit"].append(f"status {status}; its log ends: {text[-1000:]}")
    return report


def summary(report: Report) -> str:
    def listed(counts: Mapping[str, object]) -> str:
        return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))

    lines = {
        "engine": listed({name: report.engine.get(name) for name in ("device", "dtype", "kv_cache_tokens")}),
        "requests": f"{report.requests.total()}: {listed(report.requests)}",
        "outcomes": f"{listed(report.outcomes)}; the slowest took {report.slowest_s} s",
        "crowds": "; ".join(map(listed, report.crowds)),
        "counters": listed(report.counters),
        "trainer": listed(report.trainer) or "none",
        "probes": f"log-probabilities within {report.probe_error:.1g}",
        "MiB": _memory_summary(report),
        "faults": listed({check: len(report.faults.get(check, [])) for check in get_args(Check)}),
    }
    examples = [f"{check}: {fault}" for check, faults in report.faults.items() for fault in faults[:3]]
    verdict = "FAILED" if report.faults else "passed"
    return "\n".join([*(f"{name:<11}{line}" for name, line in lines.items()), *examples, verdict])


def _memory_summary(report: Report) -> str:
    """Return each process's last size, and its growth over the second half."""
    last, growth = report.memory_mib[-1] if report.memory_mib else {}, report.growth_mib
    helpers = [name for name in last if name.startswith("helper")]
    parts = [f"{name} {last[name]:.0f} ({growth.get(name, 0):+})" for name in last if name not in helpers]
    total, most = (
        sum(last[name] for name in helpers),
        max((growth.get(name, 0) for name in helpers), default=0),
    )
    return ", ".join([*parts, f"{len(helpers)} helpers {total:.0f} (at most {most:+} each)"])


def main(words: Sequence[str], paceline: Sequence[str] = PACELINE) -> int:
    options = read_options(words)
    provenance = {"commit": commit(), "hardware": hardware().model_dump()}
    report = soak(options, paceline)
    print(summary(report))
    if options.json:
        settings = {name: value for name, value in vars(options).items() if name != "json"}
        fields = {**provenance, "settings": settings, **vars(report)}
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items()]
        options.json.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(bool(report.faults))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    sys.exit(main(sys.argv[1:]))
