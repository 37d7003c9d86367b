"""Collects what a row records about its server: the version, the precision and the settings."""

import contextlib
from typing import Any

from paceline_bench.engines.command import public_launch
from paceline_bench.engines.probes import listed_context_len
from paceline_bench.engines.running import RunningServer
from paceline_bench.engines.speculation import asks_for_speculation, synthetic_acceptance_length
from paceline_bench.engines.support import package_version
from paceline_bench.errors import ServerError
from paceline_bench.results.records import ServerFacts
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.secrets import Redactor

WORK_SETTINGS = {
    "dtype": (),
    "quantization": ("quantize",),
    "kv_cache_dtype": ("quant_policy", "cache_type_k"),
    "load_format": (),
    "enable_prefix_caching": (),
    "tokenizer": ("tokenizer_path", "tokenizer_name"),
    "revision": (),
    "hf_overrides": ("json_model_override_args",),
}
"""The settings that change a server's work, by vLLM's names, each with its names in other kinds."""


def work_settings(args: dict[str, Any]) -> dict[str, Any]:
    """Return those of `args` that change the work, under vLLM's names."""
    return {
        name: args[spelling]
        for name, other_names in WORK_SETTINGS.items()
        for spelling in (name, *other_names)
        if args.get(spelling) not in (None, "auto")
    }


def describe_server(running: RunningServer, launch: Launch, redactor: Redactor) -> ServerFacts:
    """Return a ready server's facts. What it reports about itself overrides what it was given."""
    server, kind, process = running.server, running.kind, running.process
    facts = server.facts.model_copy(update={"served_name": redactor.scrub(server.served_name)})
    if process:
        args = process.command.args | public_launch(launch).engine.args
        applied = work_settings({k: v for k, v in args.items() if k not in process.command.unapplied})
        facts.work_settings, facts.device = applied, args.get("device")
        facts.dtype, facts.quantization = applied.get("dtype"), applied.get("quantization")
        if "max_model_len" not in process.command.unapplied and str(args.get("max_model_len")).isdecimal():
            facts.max_model_len = int(args["max_model_len"])
    facts.max_model_len = listed_context_len(server, kind) or facts.max_model_len
    facts.synthetic_acceptance_length = synthetic_acceptance_length(running)
    facts.speculates = asks_for_speculation(running)
    if kind.describe:
        # An older or a look-alike server may lack the route, or answer in another shape.
        with contextlib.suppress(ServerError, AttributeError, LookupError, TypeError, ValueError):
            reported = kind.describe(server, process.log_text() if process else "")
            facts = ServerFacts(**vars(facts) | {key: value for key, value in reported.items() if value})
    if not facts.version and process and kind.package and process.command.words[1:2] == ["-m"]:
        facts.version = package_version(process.command.words[0], kind.package, process.env)
    facts.version = facts.version or public_launch(launch).engine.image
    if facts.device == "cpu":
        facts.gpus = 0
    return facts
