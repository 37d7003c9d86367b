"""What a server's processes keep after their requests have ended."""

import ctypes
import gc
import platform
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import pytest
from scripted import ScriptedEngine, wait_until

from paceline.frontend.output_processor import Sequence
from paceline.frontend.structured_output import output_check
from paceline.frontend.tokenizer import Tokenizer
from paceline.ipc.engine_proc import EngineCoreProc
from paceline.ipc.link import Link
from paceline.server.exchange import Exchange

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's malloc")


@pytest.mark.parametrize(
    ("constraint", "status"),
    [({"json": {"type": "integer"}}, 200), ({"regex": "("}, 400), ({"grammar": "root ::= absent"}, 400)],
)
def test_no_request_waits_for_the_garbage_collector(server, constraint, status):
    def alive():
        return sum(type(each) in (Sequence, Exchange) for each in gc.get_objects(generation=0))

    server.answer("7")
    gc.collect(0)
    gc.disable()
    try:
        for _ in range(6):
            assert (
                server.fetch("/v1/completions", {"prompt": "a", "structured_outputs": constraint})[0]
                == status
            )
        assert alive() <= 2  # the last request may still be ending
    finally:
        gc.enable()


def test_requests_in_turn_use_one_thread_after_a_burst(server, monkeypatch):
    burst, threads, encode = threading.Barrier(4, timeout=30), [], Tokenizer.encode

    def watched_encode(*arguments, **options):
        threads.append(threading.get_ident())
        if len(threads) <= burst.parties:
            burst.wait()
        return encode(*arguments, **options)

    def send(_):
        return server.fetch("/tokenize", {"prompt": "a " * 5000})[0]

    monkeypatch.setattr(Tokenizer, "encode", watched_encode)
    with ThreadPoolExecutor(4) as clients:
        assert [*clients.map(send, range(4)), *map(send, range(8))] == [200] * 12
    assert (len(set(threads[:4])), len(set(threads[4:]))) == (4, 1)


class MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


@needs_glibc
def test_a_thread_caches_few_words(scripted_folder):
    info = ctypes.CDLL(None).mallinfo2
    info.restype = MallocInfo
    words = " ".join(map(str, range(10_000)))
    tokenizer = Tokenizer(scripted_folder)
    with ThreadPoolExecutor(1) as thread:
        before = info().used
        thread.submit(lambda: len(tokenizer._backend.encode(words))).result()
        assert info().used - before < 2**20


@needs_glibc
def test_threads_share_one_heap():
    program = """
import ctypes, threading
from paceline.server.processes.allocator import limit_malloc_arenas
limit_malloc_arenas(1)
threading.Thread(target=bytes, args=[4096]).start()
ctypes.CDLL(None).malloc_stats()
"""
    heaps = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert heaps.count("Arena") == 1


@needs_glibc
def test_free_pages_below_a_live_block_are_returned():
    program = """
import psutil
from paceline.server.processes.allocator import release_free_memory
kept = [b"x" * 2**16 + bytes([index % 256]) for index in range(1024)][-1]
before = psutil.Process().memory_info().rss
release_free_memory()
print((before - psutil.Process().memory_info().rss) // 2**20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 50


def test_a_file_that_is_no_image_loads_no_further_decoders():
    program = """
import contextlib, sys
from paceline.frontend.multimodal.images import _decode
with contextlib.suppress(OSError):
    _decode(b"plain text", 1)
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "PIL.GifImagePlugin" in modules and "PIL.EpsImagePlugin" not in modules


@pytest.mark.slow
def test_the_helper_that_checks_outputs_starts_with_its_validator():
    helpers = copy(output_check._helpers)
    helpers._reset()  # so that no earlier check has run in it
    assert "jsonschema" in helpers.call(output_check.CHECK_LIMITS, eval, "list(__import__('sys').modules)")


def test_an_engine_reports_each_idle_spell_once(monkeypatch):
    monkeypatch.setattr("paceline.ipc.engine_proc.IDLE_MS", 1)
    spells = []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, ThreadPoolExecutor(1) as thread:
        engine_proc = EngineCoreProc(ScriptedEngine(), Link(folder))
        thread.submit(engine_proc.run, on_idle=lambda: spells.append(None))
        try:
            wait_until(lambda: spells)
            time.sleep(0.05)
            assert engine_proc.submit(lambda _: len(spells)).result() == 1
            wait_until(lambda: len(spells) == 2)
        finally:
            engine_proc.stop()
