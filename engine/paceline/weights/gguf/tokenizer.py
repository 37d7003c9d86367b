"""Rebuild a checkpoint's config and tokenizer files from a GGUF header. Imports no torch."""

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from paceline.config import ConfigError
from paceline.weights.gguf.config import config_from_header
from paceline.weights.gguf.header import Header

CONTROL, USER_DEFINED = 3, 4  # two of GGUF's token types
_WORD_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
_WORD_PATTERN += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# A file only names its pre-tokenizer. For each name: the pattern, and whether GPT-2's applies after it.
PRE_TOKENIZERS = {
    "smollm": (r"\p{N}", True),
    "qwen2": (_WORD_PATTERN.replace("DIGITS", r"\p{N}"), False),
    "llama-bpe": (_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), False),
}


def write_assets(path: Path, folder: Path, tokenizer: bool = True) -> None:
    """Write config.json into `folder`, and with `tokenizer` also tokenizer.json and tokenizer_config.json."""
    header = Header(path)
    (folder / "config.json").write_text(json.dumps(config_from_header(header)))
    if not tokenizer:
        return
    _build_tokenizer(header).save(str(folder / "tokenizer.json"))
    tokens = header.require("tokenizer.ggml.tokens")
    templates = [
        {"name": name, "template": header.settings[key]}
        for name, key in {
            "default": "tokenizer.chat_template",
            "tool_use": "tokenizer.chat_template.tool_use",
        }.items()
        if key in header.settings
    ]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates or None}
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        if 0 <= (id := header.settings.get(f"tokenizer.ggml.{key}_token_id", -1)) < len(tokens):
            settings[f"{role}_token"] = tokens[id]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _build_tokenizer(header: Header) -> Tokenizer:
    model, pre_tokenizer = (header.settings.get(f"tokenizer.ggml.{key}") for key in ("model", "pre"))
    if model != "gpt2" or pre_tokenizer not in PRE_TOKENIZERS:
        raise ConfigError(
            f"the tokenizer in {header.path} ({model}, {pre_tokenizer}) cannot be rebuilt exactly; "
            "name the original model with --tokenizer"
        )
    is_llama = pre_tokenizer == "llama-bpe"
    tokens = header.require("tokenizer.ggml.tokens")
    token_types = header.require("tokenizer.ggml.token_type")
    merges = header.require("tokenizer.ggml.merges")
    try:
        vocabulary = {token: id for id, token in enumerate(tokens)}
        pairs = [tuple(merge.split(" ")) for merge in merges]
        tokenizer = Tokenizer(models.BPE(vocabulary, pairs, ignore_merges=is_llama))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"the tokenizer in {header.path} is damaged: {error}") from None

    pattern, then_gpt2_pattern = PRE_TOKENIZERS[pre_tokenizer]
    tokenizer.normalizer = normalizers.NFC() if pre_tokenizer == "qwen2" else None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2_pattern),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, special=token_type == CONTROL, normalized=False)
            for token, token_type in zip(tokens, token_types, strict=False)
            if token_type in (CONTROL, USER_DEFINED)
        ]
    )
    before = _ids_added_to_text(header, "bos", by_default=is_llama)
    after = _ids_added_to_text(header, "eos", by_default=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*(tokens[id] for id in before), "$A", *(tokens[id] for id in after)],
        special_tokens=[(tokens[id], id) for id in before + after],
    )
    return tokenizer


def _ids_added_to_text(header: Header, role: str, by_default: bool) -> list[int]:
    """Return the BOS or EOS token's id if the tokenizer adds it to every text."""
    is_added = header.settings.get(f"tokenizer.ggml.add_{role}_token", by_default)
    return [header.require(f"tokenizer.ggml.{role}_token_id")] if is_added else []
