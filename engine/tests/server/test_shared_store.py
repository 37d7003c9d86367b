import multiprocessing
import random

from paceline.server import store
from paceline.server.store import SharedStore


def test_a_value_is_whole_or_gone_and_the_newest_stay(monkeypatch):
    monkeypatch.setattr(store, "_MAX_ENTRIES", 32)
    rng, shared, written = random.Random(0), SharedStore(1000, 60), {}
    for step in range(600):
        key = str(rng.randrange(50))
        written.pop(key, None)
        written[key] = rng.randbytes(rng.randrange(8 if step % 200 < 100 else 100))
        shared.put(key, written[key])
        kept = {key: value for key in written if (value := shared.get(key)) is not None}
        assert kept.items() <= written.items()
        assert sum(map(len, kept.values())) <= 1000
        assert set(list(written)[-5:]) <= set(kept)


def test_a_value_as_large_as_the_store_fits_and_a_larger_one_evicts_nothing():
    shared = SharedStore(10, 60)
    shared.put("small", b"abc")
    shared.put("larger", bytes(11))
    assert (shared.get("small"), shared.get("larger")) == (b"abc", None)
    shared.put("full", bytes(10))
    assert (shared.get("small"), shared.get("full")) == (None, bytes(10))


def test_values_expire(monkeypatch):
    shared = SharedStore(10, 60)
    monkeypatch.setattr(store, "monotonic", lambda: 100)
    shared.put("a", b"1")
    monkeypatch.setattr(store, "monotonic", lambda: 159)
    assert shared.get("a") == b"1"
    monkeypatch.setattr(store, "monotonic", lambda: 160)
    assert shared.get("a") is None


def test_owners_are_kept_apart_and_a_forked_process_shares_the_memory():
    shared = SharedStore(100, 60)
    first, second = shared.owned_by(b"a"), shared.owned_by(b"ab")
    child = multiprocessing.get_context("fork").Process(target=first.put, args=("bc", b"1"))
    child.start()
    child.join()
    second.delete("bc")
    assert (first.get("bc"), second.get("bc"), second.get("c"), shared.get("bc")) == (b"1", None, None, None)
