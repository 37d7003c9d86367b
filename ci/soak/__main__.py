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

from ci.soak.replies import Check
from ci.soak.rounds import Report, Soak
from ci.soak.server import FEATURES, PACELINE, prepare, running
from paceline_bench.checkpoints.shapes import SHAPES


def read_options(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m ci.soak", description=__doc__)
    parser.add_argument("--model", default="random:tiny", choices=[f"random:{shape}" for shape in SHAPES])
    parser.add_argument("--minutes", type=float, default=20, help="of mixed traffic (default: 20)")
    parser.add_argument("--rounds", type=int, default=12, help="the first third warm up (default: 12)")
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
    words, adapters = prepare(options.model, features)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))  # the usual limit, which the server must raise
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        with running([*paceline, "serve", *words, *options.flags], log) as server:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240), hard))
            run = Soak(server, report, options.seed, features, adapters, options.patience)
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
        "host MiB": " ".join(f"{sum(sizes):.0f}" for sizes in report.process_mib),
        "device MiB": " ".join(f"{size:.0f}" for size in report.device_mib if size) or "none",
        "growth": listed({name: f"{share:.1%}" for name, share in report.growth.items()}),
        "faults": listed({check: len(report.faults.get(check, [])) for check in get_args(Check)}),
    }
    examples = [f"{check}: {fault}" for check, faults in report.faults.items() for fault in faults[:3]]
    verdict = "FAILED" if report.faults else "passed"
    return "\n".join([*(f"{name:<11}{line}" for name, line in lines.items()), *examples, verdict])


def main(words: Sequence[str], paceline: Sequence[str] = PACELINE) -> int:
    options = read_options(words)
    report = soak(options, paceline)
    print(summary(report))
    if options.json:
        settings = {name: value for name, value in vars(options).items() if name != "json"}
        options.json.write_text(json.dumps({"settings": settings, **vars(report)}, indent=1) + "\n")
    return int(bool(report.faults))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    sys.exit(main(sys.argv[1:]))
