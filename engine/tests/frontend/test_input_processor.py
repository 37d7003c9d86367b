"""What the input processor puts in the requests that it sends to the engine."""

import tracemalloc

from msgspec.structs import replace
from scripted import ScriptedEngine

from paceline import SamplingParams
from paceline.config import EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.settings import FrontendConfig


def seeds_after_a_start(folder, params, **settings):
    config = EngineConfig(model=str(folder), **settings)
    processor = InputProcessor(Assets(config, FrontendConfig()), ScriptedEngine().info, config.seed)
    return [sequence.request.sampling.seed for sequence in processor.admit(["hi"], params)]


def test_seeds_repeat_after_a_restart_only_if_the_server_or_the_request_has_one(scripted_folder):
    def repeated(params, **settings):
        first, second = (seeds_after_a_start(scripted_folder, params, **settings) for _ in range(2))
        return len(set(first) & set(second))

    assert repeated(SamplingParams(n=3)) == 0
    assert repeated(SamplingParams(n=3), seed=0) == 3
    assert repeated(SamplingParams(n=3, seed=0)) == 3


def test_chat_prompts_are_cached_in_proportion_to_the_kv_cache(scripted_folder):
    assets = Assets(EngineConfig(model=str(scripted_folder)), FrontendConfig())
    processor = InputProcessor(assets, replace(ScriptedEngine().info, kv_cache_tokens=256), seed=0)
    processor.encode_chat("warm")
    tracemalloc.start()
    for number in range(200):
        processor.encode_chat(f"{number:500}")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**17  # all of them take a megabyte


def test_the_sequences_of_a_call_are_numbered(server):
    server.complete(["a", "b"], n=2, max_tokens=1)
    server.complete("c", max_tokens=1)
    assert [request.index for request in server.loop.added] == [0, 1, 2, 3, 0]
