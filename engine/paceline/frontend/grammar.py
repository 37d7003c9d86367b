"""Makes a grammar from llguidance's list of grammars, for one test of the workers."""

from paceline.frontend.structured_output.grammars import Grammars, serialize
from paceline.messages import Grammar


def checked_grammar(
    rules: Grammars, tokenizer_file: str, vocab_size: int, eos_ids: tuple[int, ...]
) -> Grammar:
    return Grammar(serialize(rules), tokenizer_file, vocab_size, eos_ids)
