"""The tokens that end generation in a GGUF model.

The header names at most three, and often only one. llama.cpp recognises the others by their text, so files
rely on that. These are its rules, from `src/llama-vocab.cpp`.
"""

from paceline.weights.gguf.header import Header

END_TEXTS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
}
# Each role's token ends generation. Where the header has no id for a role, these texts are looked for.
TEXTS_BY_ROLE: dict[str, tuple[str, ...]] = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# In a vocabulary that has all the tokens on the left, the one on the right does not end generation.
EXCEPTIONS = [
    ({"<|return|>", "<|call|>"}, "<|end|>"),
    ({"<|return|>", "<|calls|>"}, "<|end|>"),
    ({"<|flush|>", "<|call|>"}, "<|end|>"),
    ({"<|flush|>", "<|calls|>"}, "<|end|>"),
    ({"<|tool_response>"}, "</s>"),
]


def end_token_ids(header: Header) -> list[int]:
    """Return the token ids that end generation, with the header's EOS first."""
    ids = {text: id for id, text in enumerate(header.settings.get("tokenizer.ggml.tokens", []))}
    ends = []
    for role, texts in TEXTS_BY_ROLE.items():
        by_text = next((ids[text] for text in texts if text in ids), None)
        ends.append(header.settings.get(f"tokenizer.ggml.{role}_token_id", by_text))
    ends += sorted(ids[text] for text in END_TEXTS & ids.keys())
    excepted = {ids.get(text) for others, text in EXCEPTIONS if others <= ids.keys()}
    return [id for id in dict.fromkeys(ends) if id is not None and id not in excepted]
