import shutil
import warnings
from contextlib import ExitStack
from functools import cache

import pytest
from http_client import Server
from scripted import AGENT_TEMPLATE, ScriptedEngine, threaded_server, write_tokenizer
from tiny_models import write_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Maps a family in `tiny_models.FAMILIES`, and any changes to its config, to a checkpoint's folder."""

    @cache
    def folder(family="llama", **changes):
        return write_tiny_model(tmp_path_factory.mktemp(family), family, **changes)

    return folder


@pytest.fixture(autouse=True)
def allow_legacy_completions():
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)  # the client's word for the route


@pytest.fixture(scope="session")
def folder(tiny_model, tmp_path_factory):
    """A tiny random model with a tokenizer."""
    copy = tmp_path_factory.mktemp("real")
    shutil.copytree(tiny_model(max_position_embeddings=512), copy, dirs_exist_ok=True)
    write_tokenizer(copy, special=["<think>", "</think>"])
    return str(copy)


@pytest.fixture(scope="session")
def reference(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


@pytest.fixture(scope="session")
def scripted_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder, loop = tmp_path_factory.mktemp("scripted"), ScriptedEngine()
    tokenizer = write_tokenizer(folder)
    with threaded_server(loop, folder) as url:
        yield Server(url, loop, tokenizer)


@pytest.fixture
def server(shared_server):
    shared_server.loop.reset()
    return shared_server


@pytest.fixture(scope="module")
def shared_agent_server(tmp_path_factory):
    folder, loop = tmp_path_factory.mktemp("agent"), ScriptedEngine(context=2048)
    tokenizer = write_tokenizer(folder, template=AGENT_TEMPLATE, special=["<tool_call>", "</think>"])
    with threaded_server(loop, folder) as url:
        yield Server(url, loop, tokenizer)


@pytest.fixture
def agent_server(shared_agent_server):
    """A scripted server whose template has tools and reasoning."""
    shared_agent_server.loop.reset()
    return shared_agent_server


@pytest.fixture
def start_server(tmp_path):
    """Starts a scripted server with options of its own."""
    with ExitStack() as stack:

        def start(checkpoint=None, context=128, **options):
            loop, tokenizer = ScriptedEngine(context), write_tokenizer(tmp_path, **checkpoint or {})
            return Server(stack.enter_context(threaded_server(loop, tmp_path, **options)), loop, tokenizer)

        yield start
