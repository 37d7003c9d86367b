"""Which blocks of the KV cache each request holds.

`coordinator` is the entry point. It has one manager for each group of layers, and all draw on one
`block_pool`. A new kind of cache is a subclass of `manager.CacheManager`, listed in `coordinator.MANAGERS`.
"""
