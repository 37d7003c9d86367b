"""The pooling routes on a scripted engine, whose vectors are sums of token ids."""

import http.client
import json
import string
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import openai
import pytest
import tokenizers
from http_client import Server
from scripted import ScriptedEngine, pooled, threaded_server, wait_until

from paceline.server.routes import ROUTES

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "cat", "##s"]
KINDS = {
    "embed": dict(task="embed", vector_size=3),
    "classify": dict(task="classify", vector_size=2, labels=("even", "odd")),
    "cross": dict(task="classify", vector_size=1, token_types=2),
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    with ExitStack() as stack:
        loops = {kind: ScriptedEngine(16, len(WORDS), **info) for kind, info in KINDS.items()}
        tokenizer = tokenizers.Tokenizer.from_str(
            tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt")).to_str()
        )
        yield {
            kind: Server(stack.enter_context(threaded_server(loop, folder)), loop, tokenizer)
            for kind, loop in loops.items()
        }


def test_embeddings_in_every_form(bert):
    create, cats = bert["embed"].client.embeddings.create, [2, 31, 32, 5, 3]
    for form in (openai.omit, "float"):  # the client's default is base64
        for given in ("CATS á", ["cats a"], cats, [cats]):
            reply = create(model="tiny", input=given, encoding_format=form)
            assert (reply.data[0].embedding, reply.usage.prompt_tokens) == (pooled(cats, 3), 5)
    reply = create(model="tiny", input=["a", "b c"], dimensions=2, extra_body={"use_activation": False})
    assert [(each.index, each.embedding) for each in reply.data] == [(0, [2, 5, 3]), (1, [5, 6, 7])]
    pooling = bert["embed"].loop.added[-1].pooling
    assert (pooling.dimensions, pooling.activation) == (2, False)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_are_cut_and_typed_as_the_library_does(bert, side):
    server, texts = bert["cross"], [" ".join(string.ascii_lowercase[:size]) for size in (0, 2, 6, 7, 12)]
    for keep in (-1, 12, 7):
        server.tokenizer.enable_truncation(16 if keep == -1 else keep, direction=side)
        for query in texts:
            body = dict(text_1=query, text_2=texts, truncate_prompt_tokens=keep, truncation_side=side)
            assert server.fetch("/score", body)[0] == 200
            wanted = [server.tokenizer.encode(query, text) for text in texts]
            sent = [(each.prompt, each.token_types) for each in server.loop.added[-len(texts) :]]
            assert sent == [(each.ids, each.type_ids) for each in wanted]


@pytest.mark.parametrize("sizes", [(20, 33_000), (33_000, 20), (34_000, 33_000)])
def test_the_longer_of_a_huge_pair_gets_the_spare_token(bert, sizes):
    server, (query, text) = bert["cross"], ("a " * sizes[0], "b " * sizes[1])
    server.fetch("/score", {"queries": query, "documents": text, "truncate_prompt_tokens": -1})
    kept = 7 if sizes[0] > sizes[1] else 6
    assert server.loop.added[-1].prompt == [2, *[5] * kept, 3, *[6] * (13 - kept), 3]


def test_the_longer_of_a_pair_is_the_one_with_more_tokens(bert):
    server, query = bert["cross"], "a   " * 20_000
    server.fetch("/score", {"queries": query, "documents": "b " * 30_000, "truncate_prompt_tokens": -1})
    assert server.loop.added[-1].prompt == [2, *[5] * 6, 3, *[6] * 7, 3]


def test_a_checkpoints_prompts(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    settings = {"prompts": {"query": "q ", "passage": "p "}, "default_prompt_name": "passage"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))

    def sent(path, **body):
        assert server.fetch(path, body)[0] == 200
        return "".join(WORDS[id] for id in server.loop.added[-1].prompt[1:-1])

    engine = ScriptedEngine(16, len(WORDS), **KINDS["embed"])
    with threaded_server(engine, tmp_path) as url:
        server = Server(url, engine)
        assert sent("/v1/embeddings", input="a") == "pa"
        assert sent("/v1/embeddings", input="a", prompt_name="query") == "qa"
        assert sent("/v1/embeddings", input="a", prompt_name="") == "a"
        assert sent("/v1/embeddings", input=[2, 5, 3]) == "a"
        status, reply, _ = server.fetch("/v1/embeddings", {"input": "a", "prompt_name": "title"})
        assert status == 400 and "one of query, document, passage" in reply["error"]["message"]
    engine = ScriptedEngine(16, len(WORDS), **KINDS["cross"])
    with threaded_server(engine, tmp_path) as url:
        server = Server(url, engine)
        assert sent("/score", queries="a", documents="b") == "pa[SEP]b"


def test_a_pair_keeps_its_types_without_special_tokens(bert):
    server = bert["cross"]
    server.tokenizer.no_truncation()
    server.fetch("/score", {"queries": "a b", "documents": "c", "add_special_tokens": False})
    sent, wanted = server.loop.added[-1], server.tokenizer.encode("a b", "c", add_special_tokens=False)
    assert (sent.prompt, sent.token_types) == (wanted.ids, wanted.type_ids) == ([5, 6, 7], [0, 0, 1])


@pytest.mark.parametrize(("side", "kept"), [("right", [5, 6]), ("left", [7, 8])])
def test_a_huge_input_is_cut_at_the_right_end(bert, side, kept):
    body = {"input": "a b " + "z " * 10**6 + "c d", "truncate_prompt_tokens": 4, "truncation_side": side}
    bert["embed"].fetch("/v1/embeddings", body)
    assert bert["embed"].loop.added[-1].prompt == [2, *kept, 3]


@pytest.mark.slow
def test_text_with_few_tokens_has_a_limit_too(bert):
    replies = [bert["embed"].fetch("/v1/embeddings", {"input": " " * size})[1] for size in (2**22, 2**22 + 1)]
    assert replies[0]["usage"]["prompt_tokens"] == 2
    assert "at most 4194304 characters" in replies[1]["error"]["message"]


def test_labels_scores_and_ranks(bert):
    _, reply, _ = bert["classify"].fetch("/classify", {"input": [[9, 1], [1, 9]]})
    assert reply["data"][1] == {"index": 1, "label": "odd", "probs": [1, 9], "num_classes": 2}
    assert reply["data"][0]["label"] == "even"
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        _, reply, _ = bert["cross"].fetch(path, {"query": "a", "documents": ["b", "z", "c"], "top_n": 2})
        assert reply["results"] == [
            {"index": 1, "document": {"text": "z"}, "relevance_score": 43},
            {"index": 2, "document": {"text": "c"}, "relevance_score": 20},
        ]
    _, reply, _ = bert["embed"].fetch("/v1/score", {"queries": ["a", "b"], "documents": ["z", "b"]})
    cosine = np.dot([2, 5, 3], [2, 30, 3]) / np.linalg.norm([2, 5, 3]) / np.linalg.norm([2, 30, 3])
    assert [each["score"] for each in reply["data"]] == pytest.approx([cosine, 1])


@pytest.mark.parametrize(
    ("kind", "path", "body", "cause"),
    [
        ("embed", "/v1/chat/completions", {"messages": []}, "cannot generate text. It can make embeddings"),
        ("embed", "/classify", {"input": "a"}, "cannot classify"),
        ("classify", "/score", {"text_1": "a", "text_2": "b"}, "cannot score"),
        ("classify", "/classify", {"input": "a", "dimensions": 1}, "needs an embedding model"),
        ("embed", "/v1/embeddings", {"input": []}, "empty"),
        ("embed", "/v1/embeddings", {"input": [len(WORDS)]}, "no token id"),
        ("embed", "/v1/embeddings", {"input": [1, "a"]}, "no token id"),
        ("embed", "/v1/embeddings", {"input": ["a"] * 2049}, "1 to 2048"),
        ("embed", "/v1/embeddings", {"input": "a " * 15}, "16 tokens, but an input has 17"),
        ("embed", "/v1/embeddings", {"input": "a " * 500_000}, "1000000 characters"),
        ("embed", "/v1/embeddings", {"input": "a", "dimensions": 4}, "from 1 to 3"),
        ("embed", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "over 2"),
        ("embed", "/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("cross", "/score", {"queries": ["a", "b"], "documents": ["c"]}, "2 queries and 1 documents"),
        ("cross", "/score", {"queries": [], "documents": []}, "documents must hold"),
        ("cross", "/score", {"queries": "a", "text_1": "a", "text_2": "b"}, "exactly one of"),
        ("cross", "/rerank", {"query": "a", "documents": "b", "top_n": -1}, "top_n"),
        ("cross", "/rerank", {"query": "a", "documents": "b", "normalize": False}, "use_activation"),
        ("cross", "/rerank", {"query": "a", "documents": "b", "instruction": "c"}, "not supported"),
    ],
)
def test_refusals(bert, kind, path, body, cause):
    status, reply, _ = bert[kind].fetch(path, body)
    assert status == 400
    assert cause in reply["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path"),
    [("embed", "/v1/embeddings"), ("classify", "/classify"), ("cross", "/score"), ("embed", "/rerank")],
)
def test_odd_fields_are_never_a_server_error(bert, kind, path):
    good = {"input": "a b", "query": "a", "queries": "a", "documents": ["b", ""]}
    for name in ROUTES[path].schema.__struct_fields__:
        for value in (None, False, 0, -1, 3, 2**64, "", [], [[]], [""], [True], ["a", [1]]):
            status, reply, _ = bert[kind].fetch(path, good | {name: value})
            assert status in (200, 400), (name, value, reply)


def test_a_text_model_refuses_the_other_tasks(server):
    for path in ("/v1/embeddings", "/classify", "/score", "/v1/rerank", "/v1/audio/transcriptions"):
        status, reply, _ = server.fetch(path, {"input": "a"})
        assert (status, reply["error"]["message"][-21:]) == (400, "It can generate text.")


def test_a_departure_aborts_every_input_and_is_counted(bert):
    server = bert["classify"]
    server.loop.stall_after = 0
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/classify", json.dumps({"input": ["a", "b", "c"]}))
    wait_until(lambda: len(server.loop.open) == 3)
    connection.close()
    wait_until(lambda: not server.loop.open)
    server.loop.reset()
    assert 'finished_reason="abort",model_name="tiny"} 3.0' in server.fetch("/metrics")[1]


@pytest.mark.slow
def test_a_text_server_imports_nothing_for_media(scripted_folder):
    program = (
        "import sys, paceline.server.processes.supervisor as s;"
        f"s.Assets(s.EngineConfig(model='{scripted_folder}'), s.FrontendConfig());"
        "print(*{'PIL', 'soundfile', 'scipy', 'transformers', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
