import random
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from paceline.frontend.chat import prompt_encoder
from paceline.frontend.chat.prompt_encoder import PromptEncoder
from paceline.frontend.tokenizer import Tokenizer

SCRAPS = [
    "",
    " ",
    "  ",
    "\n",
    "\n\n",
    "word",
    " the",
    "ing",
    "é",
    "e\u0301",
    "猫",
    "🙂",
    "<",
    "|>",
    "<|",
    "s>",
    "12",
]
# Byte-level BPE, SentencePiece's Unigram (whose <mask> takes the space before it), and WordPiece.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["<|im_start|>", "<|im_end|>"],
    "FacebookAI/xlm-roberta-base": ["<s>", "</s>", "<mask>"],
    "google-bert/bert-base-uncased": ["[CLS]", "[SEP]"],
}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(prompt_encoder, "MIN_PIECE_CHARACTERS", 2)


def check_random_texts(tokenizer, tokens, **options):
    encoder, rng = PromptEncoder(tokenizer, "".join(tokens), **options), random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices(SCRAPS + tokens * 2, k=rng.randrange(14)))
        assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False), text
    return encoder


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_ids_equal_those_of_the_whole_text(model):
    tokenizer = Tokenizer(Path(hf_hub_download(model, "tokenizer.json")).parent)
    assert tokenizer.hard_boundaries("".join(MODELS[model]))
    check_random_texts(tokenizer, MODELS[model])


@pytest.fixture
def awkward(tmp_path):
    """A tokenizer that marks only the start of a text with a space, and whose added tokens overlap."""
    letters = sorted(set("".join(SCRAPS) + "▁abx"))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: id for id, each in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    stripping = [tokenizers.AddedToken("<l>", lstrip=True), tokenizers.AddedToken("<r>", rstrip=True)]
    backend.add_special_tokens(["<s>", "<a>", "x<a>", "<b>", "ing<b", *stripping])
    backend.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(tmp_path)


def test_no_cut_is_made_where_it_could_change_a_token(awkward):
    encoder = check_random_texts(awkward, ["<s>", "<a>", "x<a>", "<b>", "<l>", "<r>"], max_bytes=4000)
    assert 0 < len(encoder._cache) < 13


def test_only_new_messages_are_tokenised_and_salts_share_nothing(awkward, monkeypatch):
    encoder, batches, encode = PromptEncoder(awkward, "<s>"), [], awkward.encode_batch
    monkeypatch.setattr(
        awkward, "encode_batch", lambda texts, **rest: batches.append(texts) or encode(texts, **rest)
    )
    for text, salt in [("<s>a<s>b", None), ("<s>a<s>b<s>x", None), ("<s>a", "other")]:
        encoder.encode(text, salt)
    assert batches == [["<s>a", "<s>b"], ["<s>x"], ["<s>a"]]
