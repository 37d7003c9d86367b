"""The tokenizer and the detokenizer, against tokenizers and transformers."""

import json
import random

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import write_tokenizer
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.config import EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Whitespace before a digit, where transformers 5 drops a step of SmolLM2's tokenizer.json.
SPACED_DIGITS = [
    "Steps:\n\n1. Boil the water.\n\n2. Add the pasta.\n\n3. Stir.\n\n4. Drain it.\n\n5. Serve.",
    "total 12\n-rw-r--r--  1 root root   220 Jan  6 a.txt",
]


@pytest.fixture(scope="module")
def smollm_assets():
    return Assets(EngineConfig(model=SMOLLM), FrontendConfig())


def detokenize(tokenizer, token_ids):
    detokenizer = Detokenizer(tokenizer.pieces, tokenizer.special_ids)
    return "".join(map(detokenizer.step, token_ids)) + detokenizer.flush()


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """Return our tokenizer and the library's, with tokens that start or end inside a character."""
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


def test_a_panic_in_the_library_refuses_only_that_text(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("(a|aa)+$"), "isolated")  # it backtracks
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer(tmp_path)
    with pytest.raises(RequestError, match="tokenizer failed on this text"):
        ours.encode("a" * 60 + "b", add_special_tokens=False)
    assert len(ours.encode("ab", add_special_tokens=False)) == 2


@pytest.mark.slow
def test_a_real_tokenizer_matches_transformers(smollm_assets):
    ours, reference, rng = smollm_assets.tokenizer, AutoTokenizer.from_pretrained(SMOLLM), random.Random(0)
    messages = [
        {"role": "system", "content": "Be <brief>."},
        {"role": "user", "content": "ž猫🙂 and\n  more "},
    ]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(smollm_assets.template.render(messages), add_special_tokens=False) == expected
    text = " ".join(rng.choices(["the", "1234567", "ž猫🙂", "\n\n", "    ", "don't", "<|im_end|>"], k=20_000))
    whole = ours.encode(text, add_special_tokens=True)
    for keep, kept in [("first", whole[:5000]), ("last", whole[-5000:])]:
        assert ours.encode_bounded(text, add_special_tokens=True, max_tokens=5000, keep=keep) == (kept, False)
    token_ids = rng.sample(range(len(reference)), len(reference))
    assert detokenize(ours, token_ids) == reference.decode(token_ids, skip_special_tokens=True)


@pytest.mark.slow
def test_smollm_is_tokenised_as_its_training_data_was(smollm_assets):
    """datatrove, which tokenised that data, loads tokenizer.json as it is."""
    ours = smollm_assets.tokenizer
    trained = tokenizers.Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    for text in SPACED_DIGITS:
        assert ours.encode(text, add_special_tokens=False) == trained.encode(text).ids
    assert list(map(ours.token_text, ours.encode("a    1", add_special_tokens=False))) == ["a", "    ", "1"]


@pytest.mark.nightly
def test_smollm_finds_our_tokens_likelier_than_those_of_transformers(smollm_assets):
    import torch

    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")

    def log_likelihood(token_ids):
        batch = torch.tensor([token_ids])
        return -model(batch, labels=batch).loss.item() * (len(token_ids) - 1)

    for text in SPACED_DIGITS:
        ours = log_likelihood(smollm_assets.tokenizer.encode(text, add_special_tokens=False))
        theirs = log_likelihood(AutoTokenizer.from_pretrained(SMOLLM).encode(text))
        assert ours > theirs + 5
