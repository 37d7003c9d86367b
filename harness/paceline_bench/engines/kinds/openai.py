from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.engines.kind import Kind, ignore_eos, reported

KIND = Kind(
    routes=OPENAI_ROUTES,
    lacks=(),
    counts=True,
    token_ids=True,
    force_length=ignore_eos,
    probed=True,
    describe=reported("/version", version="version", dtype="dtype", kv_cache_tokens="kv_cache_tokens"),
)
