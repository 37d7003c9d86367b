"""The `paceline` command on the real engine, with the fault that its first argument names."""

import itertools
import sys

from paceline import cli
from paceline.core.kv_cache.recurrent_state import RecurrentStateManager


def wrong_state():
    """Prefixes of one length share a snapshot. The kernels would refuse one of another length."""

    def by_length(method):
        return lambda self, hashes, count: method(self, [b"%d:" % each for each in range(count)], count)

    RecurrentStateManager.reused_keys = by_length(RecurrentStateManager.reused_keys)
    RecurrentStateManager.find_longest_hit = by_length(RecurrentStateManager.find_longest_hit)


def stale_images():
    """Their embeddings outlive a weight update, until the probes have their first answers."""
    from paceline.worker.multimodal.encoder_cache import EncoderCache

    clear, calls = EncoderCache.clear, itertools.count()
    EncoderCache.clear = lambda self: next(calls) and clear(self)


def lost_state():
    """One request keeps its state's blocks."""
    free, calls = RecurrentStateManager.free, itertools.count()

    def leaky(self, slot):
        if next(calls) == 50:
            self.pool.claim([self.tables[slot]])
        free(self, slot)

    RecurrentStateManager.free = leaky


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    cli.main()
