"""What a front end keeps after its requests have ended."""

import ctypes
import gc
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.frontend.output_processor import Sequence
from paceline.frontend.tokenizer import Tokenizer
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
