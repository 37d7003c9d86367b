"""Finds out whether a server speculates, and whether it accepts drafts at a set rate instead of checking."""

import ast
import contextlib
import json
import re
from itertools import pairwise
from typing import Any

from paceline_bench.engines.counters import read_series
from paceline_bench.engines.process import ServerProcess
from paceline_bench.engines.running import RunningServer
from paceline_bench.errors import ServerError

SYNTHETIC_GAUGE = "paceline:synthetic_acceptance_length"
SGLANG_VARIABLE = "SGLANG_SIMULATE_ACC_LEN"
CONFIG_FLAG = re.compile(r"(?:--speculative[-_]config|-sc)(?:\.([\w-]+)\+?)?(?:=(.*))?", re.DOTALL)
LOGGED_ARGS = re.compile(r"non-default args: .*?'speculative_config': (\{[^{}]*\})")
"""vLLM logs its settings, wherever they came from: a YAML file, or a script around it."""
SPECULATION_FLAG = re.compile(r"--spec(ulative)?[-_]|-sc\b")


def _speculative_config(process: ServerProcess) -> dict[str, Any]:
    """Return vLLM's `--speculative-config`, from its log or as its flags give it: in JSON or key by key."""
    config: dict[str, Any] = {}
    if logged := LOGGED_ARGS.search(process.log_text()):
        with contextlib.suppress(SyntaxError, TypeError, ValueError):
            config |= ast.literal_eval(logged[1])
    for word, following in pairwise([*process.command.words, ""]):
        if flag := CONFIG_FLAG.fullmatch(word):
            value: Any = following if flag[2] is None else flag[2]
            with contextlib.suppress(ValueError):
                value = json.loads(value)
            if flag[1]:
                config[flag[1].replace("-", "_")] = value
            elif isinstance(value, dict):
                config |= value
    return config


def _length_from_launch(process: ServerProcess) -> float | None:
    config = _speculative_config(process)
    if config.get("rejection_sample_method") == "synthetic":
        if (length := config.get("synthetic_acceptance_length")) is not None:
            return float(length)
        rates = config["synthetic_acceptance_rates"]
        return 1 + sum(map(float, rates if isinstance(rates, list) else str(rates).split(",")))
    simulated = float(process.env.get(SGLANG_VARIABLE) or 0)
    return simulated if simulated > 0 and any("sglang" in word for word in process.command.words) else None


def synthetic_acceptance_length(running: RunningServer) -> float | None:
    """Return the mean tokens a step that a server was told to accept, or None if it checks its drafts."""
    for process in running.processes:
        with contextlib.suppress(KeyError, TypeError, ValueError):  # The server would have refused to start.
            if length := _length_from_launch(process):
                return round(length, 6)
    with contextlib.suppress(ServerError, ValueError):
        if running.kind.counts:
            return max(read_series(running.server, [SYNTHETIC_GAUGE])[SYNTHETIC_GAUGE], default=None)
    return None


def asks_for_speculation(running: RunningServer) -> bool:
    return any(SPECULATION_FLAG.match(word) for each in running.processes for word in each.command.words)
