"""The KV cache of a drafter with a checkpoint of its own: further pages for each of the target's blocks."""

from collections.abc import Sequence

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention
from paceline.worker.kv_cache import KVCache
from paceline.worker.recurrent_state import StateLayout
from paceline.worker.speculation.drafter import Target


def make_draft_caches(
    target: Target, layers: Sequence[Attention], state: StateLayout | None = None
) -> list[KVCache]:
    """Every layer borrows the block table of one of the target's groups that keeps all of its blocks."""
    kinds, like = [group.kind for group in target.groups], target.hidden
    group = next((index for index, kind in enumerate(kinds) if kind in ("full", "mla")), None)
    if group is None:
        raise ConfigError("a drafter with a cache needs a served model with a layer of full attention")
    by_spec = {layer.spec: [each for each in layers if each.spec == layer.spec] for layer in layers}
    caches = [
        KVCache(alike, target.limits.block_size, like.dtype, like.device, target.kv_cache_dtype, state)
        for alike in ([layers] if state else by_spec.values())
    ]
    for cache in caches:
        if sum(each.kind != "recurrent" for each in cache.groups) > 1:
            raise ConfigError("a hybrid draft model's attention layers must all be alike")
        cache.renumber_groups([group])
        target.slots.add_tables(cache.block_table_ids.values())
    return caches
