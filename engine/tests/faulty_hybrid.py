"""The `paceline` command on the real engine, with the fault that its first argument names."""

import itertools
import sys

from paceline import cli
from paceline.core.kv_cache.recurrent_state import RecurrentStateManager


def wrong_state():
    """A request that hits a snapshot starts from whatever its blocks held."""
    finish_step = RecurrentStateManager.finish_step
    RecurrentStateManager.finish_step = lambda self, step: finish_step(self, step)._replace(restores=[])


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
