"""Any server with OpenAI's routes. What else it can do is found out by trying."""

from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.engines.kind import Kind, describe_from, ignore_eos

KIND = Kind(
    routes=OPENAI_ROUTES,
    lacks=(),
    counts=True,
    token_ids=True,
    force_length=ignore_eos,
    probed=True,
    describe=describe_from("/version", version="version", dtype="dtype", kv_cache_tokens="kv_cache_tokens"),
)
