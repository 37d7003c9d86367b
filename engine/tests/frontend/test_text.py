"""The tokenizer, the detokenizer and chat templates, against tokenizers and transformers."""

import json
import random
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scripted import write_tokenizer
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Detokenizer, Tokenizer
from paceline.messages import Request

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

CONVERSATION = [
    {"role": "system", "content": "Be <brief>."},
    {"role": "user", "content": "ž猫🙂 and\n  more "},
    {"role": "assistant", "content": "Well, "},
]
TOOLS = [
    {"type": "function", "function": {"name": "é<f>", "description": "d", "parameters": {"b": 1, "a": 2}}}
]


def assets(model, **options):
    return Assets(EngineConfig(model=str(model)), FrontendConfig(**options))


def detokenize(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer, tokenizer.special_ids)
    return "".join(map(detokenizer.step, token_ids)) + detokenizer.flush()


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """Ours and the library's, with tokens that start or end inside a character."""
    folder = tmp_path_factory.mktemp("bytes")
    content = json.loads(write_tokenizer(folder).to_str())
    vocab = content["model"]["vocab"]
    vocab |= {word: len(vocab) + at for at, word in enumerate(["aÃ", "©b", "ðŁ", "ĻĤðŁ", "ï¿½"])}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return Tokenizer(folder), tokenizers.Tokenizer.from_str(json.dumps(content))


@seeded
@given(st.lists(st.integers(0, 280) | st.integers(262, 272) | st.text(max_size=2), max_size=12))
def test_any_byte_level_tokens_decode_as_the_library_does(byte_level, items):
    ours, reference = byte_level
    token_ids = [
        id for item in items for id in (reference.encode(item).ids if isinstance(item, str) else [item])
    ]
    assert detokenize(ours, token_ids) == reference.decode(token_ids)


def test_tokens_listed_only_in_the_config(tmp_path):
    size, path = write_tokenizer(tmp_path).get_vocab_size(), tmp_path / "tokenizer_config.json"
    listed = {size + 1: {"content": "<b>", "special": True}, size: {"content": "<a>", "special": False}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": listed}))
    ours, expected = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path).encode("x<a><b>")
    assert ours.encode("x<a><b>", add_special_tokens=True) == expected
    assert detokenize(ours, expected) == "x<a>"


def test_sentencepiece_keeps_spaces_and_joins_bytes(tmp_path):
    vocab = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    model = models.BPE({token: id for id, token in enumerate(vocab)}, [("▁", "a")], byte_fallback=True)
    reference = tokenizers.Tokenizer(model)
    reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    reference.decoder = decoders.Sequence(steps)
    reference.save(str(tmp_path / "tokenizer.json"))
    text = "a ž猫🙂  b\n"
    assert detokenize(Tokenizer(tmp_path), reference.encode(text).ids) == " " + text


def plainly_stopped(pieces, stops, min_tokens):
    """The text before the first stop string to end after `min_tokens`, that string, and the tokens used."""
    text = ""
    for count, piece in enumerate(pieces, 1):
        for letter in piece:
            text += letter
            if count > min_tokens and (ending := [stop for stop in stops if text.endswith(stop)]):
                return text.removesuffix(longest := max(ending, key=len)), longest, count
    return text, None, len(pieces)


@settings(seeded, max_examples=400)
@given(
    st.lists(st.text("ab", max_size=3), min_size=2),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(0, 2),
    st.booleans(),
)
@example(["ab", "a"], ["b", "aba"], 1, False)  # one that comes too early lies inside one that counts
def test_stop_strings_end_a_stream_as_they_would_the_whole_text(pieces, stops, min_tokens, kept):
    params = SamplingParams(stop=stops, min_tokens=min_tokens, include_stop_str_in_output=kept)
    detokenizer = Detokenizer(SimpleNamespace(pieces=pieces), frozenset())
    sequence, streamed = Sequence(Request(0, [0], len(pieces)), params, detokenizer), ""
    while not sequence.finish_reason:
        sequence.push(len(sequence.token_ids), None)
        streamed += sequence.texts[-1]
        held = "".join(pieces[: len(sequence.token_ids)]).removeprefix(streamed)
        assert sequence.finish_reason or any(stop.startswith(held) for stop in stops)
    text, stop, count = plainly_stopped(pieces, stops, min_tokens)
    assert streamed == sequence.text == text + (stop if stop and kept else "")
    assert (sequence.stop_reason, len(sequence.token_ids)) == (stop, count)
    assert sequence.finish_reason == ("stop" if stop else "length")


@pytest.mark.parametrize("trim", ["", " | trim"])
@pytest.mark.parametrize("continued", [False, True])
def test_templates_render_as_in_transformers(tmp_path, trim, continued):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{{ tools | tojson }}{{ tools | tojson(indent=1) }}{{ mood }}"
        "{{ strftime_now('%%') }}\n"
        "{% for m in messages %}\n  {% if m.role == 'system' %}{% continue %}{% endif %}\n"
        "{% generation %}{{ m.content" + trim + " }}{% endgeneration %}{{ eos_token }}\n{% endfor %}"
    )
    options = {"tools": TOOLS, "continue_final_message": continued, "add_generation_prompt": not continued}
    reference = AutoTokenizer.from_pretrained(tmp_path)
    expected = reference.apply_chat_template(CONVERSATION, tokenize=False, mood="calm", **options)
    template = assets(tmp_path, default_chat_template_kwargs={"mood": "loud"}).template
    assert template.render(CONVERSATION, chat_template_kwargs={"mood": "calm"}, **options) == expected


@pytest.mark.parametrize(("known", "role"), [("", "system"), ("{# 'developer' #}", "developer")])
def test_a_developer_is_the_system_unless_the_template_knows_better(scripted_folder, known, role):
    template = assets(scripted_folder, chat_template=known + "{{ messages[0].role }}").template
    assert template.render([{"role": "developer", "content": "Be brief."}]) == role


def test_a_template_that_raises_refuses_the_request(scripted_folder):
    template = assets(scripted_folder, chat_template="{{ raise_exception('roles must alternate') }}").template
    with pytest.raises(RequestError, match="roles must alternate"):
        template.render(CONVERSATION)
    with pytest.raises(RequestError, match="the text of a Jinja template"):
        template.render(CONVERSATION, chat_template="templates/mine.jinja")


def test_bad_files_are_named(tmp_path):
    write_tokenizer(tmp_path)
    for template, cause in [("{% if", "not valid Jinja"), ("missing.jinja", "missing.jinja cannot be read")]:
        with pytest.raises(ConfigError, match=cause):
            assets(tmp_path, chat_template=template)
    for content, cause in [("{", "generation_config.json"), (json.dumps({"top_p": 2}), "top_p")]:
        (tmp_path / "generation_config.json").write_text(content)
        with pytest.raises(ConfigError, match=cause):
            assets(tmp_path)


@pytest.mark.slow
def test_a_real_tokenizer_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, reference, rng = assets(name), AutoTokenizer.from_pretrained(name), random.Random(0)
    expected = reference.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    assert ours.tokenizer.encode(ours.template.render(CONVERSATION), add_special_tokens=False) == expected
    text = " ".join(rng.choices(["the", "1234567", "ž猫🙂", "\n\n", "    ", "don't", "<|im_end|>"], k=20_000))
    whole = ours.tokenizer.encode(text, add_special_tokens=True)
    assert ours.tokenizer.encode_end(text, True, 5000, "first") == (whole[:5000], False)
    assert ours.tokenizer.encode_end(text, True, 5000, "last") == (whole[-5000:], False)
    token_ids = rng.sample(range(len(reference)), len(reference))
    assert detokenize(ours.tokenizer, token_ids) == reference.decode(token_ids, skip_special_tokens=True)
