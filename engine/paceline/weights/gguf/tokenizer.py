"""The small files of a checkpoint, made from a GGUF file. No torch is imported."""

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from paceline.config import ConfigError
from paceline.weights.gguf.config import config_fields
from paceline.weights.gguf.header import Header

CONTROL, USER_DEFINED = 3, 4
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
_WORDS += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# A file only names how text is cut before merging: the pattern, and whether GPT-2's then applies too.
SPLITS = {
    "smollm": (r"\p{N}", True),
    "qwen2": (_WORDS.replace("DIGITS", r"\p{N}"), False),
    "llama-bpe": (_WORDS.replace("DIGITS", r"\p{N}{1,3}"), False),
}


def write_assets(path: Path, folder: Path, tokenizer: bool = True) -> None:
    header = Header(path)
    (folder / "config.json").write_text(json.dumps(config_fields(header)))
    if not tokenizer:
        return
    _tokenizer(header).save(str(folder / "tokenizer.json"))
    tokens = header.need("tokenizer.ggml.tokens")
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": header.settings.get("tokenizer.chat_template"),
    }
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if 0 <= (id := header.settings.get(f"tokenizer.ggml.{key}_token_id", -1)) < len(tokens):
            settings[f"{role}_token"] = tokens[id]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _tokenizer(header: Header) -> Tokenizer:
    kind, split = (header.settings.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if kind != "gpt2" or split not in SPLITS:
        raise ConfigError(
            f"the tokenizer in {header.path} ({kind}, {split}) cannot be rebuilt exactly; "
            "name the original model with --tokenizer"
        )
    tokens, types, merges = (
        header.need(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type", "merges")
    )
    try:
        vocabulary, pairs = (
            {token: id for id, token in enumerate(tokens)},
            [tuple(pair.split(" ")) for pair in merges],
        )
        tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=split == "llama-bpe"))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"the tokenizer in {header.path} is damaged: {error}") from None
    pattern, then_gpt2 = SPLITS[split]
    tokenizer.normalizer = normalizers.NFC() if split == "qwen2" else None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    whole = [
        (token, own) for token, own in zip(tokens, types, strict=False) if own in (CONTROL, USER_DEFINED)
    ]
    tokenizer.add_tokens(
        [AddedToken(token, special=own == CONTROL, normalized=False) for token, own in whole]
    )
    before, after = (
        [header.need(f"tokenizer.ggml.{end}_token_id")]
        if header.settings.get(f"tokenizer.ggml.add_{end}_token", usual)
        else []
        for end, usual in (("bos", split == "llama-bpe"), ("eos", False))
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*(tokens[id] for id in before), "$A", *(tokens[id] for id in after)],
        special_tokens=[(tokens[id], id) for id in before + after],
    )
    return tokenizer
