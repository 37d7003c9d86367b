"""paceline, which takes vLLM's flags and has its routes."""

from dataclasses import replace

from paceline_bench.engines.kind import describe_from
from paceline_bench.engines.kinds import vllm

_FACTS = ("version", "device", "dtype", "quantization", "kv_cache_tokens")

KIND = replace(
    vllm.KIND,
    module="paceline",
    program="paceline",
    env={},
    cache_report_args={},  # It always reports cached tokens.
    describe=describe_from("/version", **{fact: fact for fact in _FACTS}),
)
