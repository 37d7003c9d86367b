"""Compiling grammars on the engine's threads."""

import time

from scripted import EOS, write_tokenizer

from paceline import matchers
from paceline.messages import Grammar


def test_grammars_that_arrive_together_index_the_vocabulary_once(tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    index, indexed = matchers.LLTokenizer, []

    def slow_index(*arguments, **options):
        indexed.append(time.sleep(0.05))
        return index(*arguments, **options)

    monkeypatch.setattr(matchers, "LLTokenizer", slow_index)
    grammars = [Grammar(f'start: "{text}"', str(tmp_path / "tokenizer.json"), 512, (EOS,)) for text in "abcd"]
    with matchers.grammar_threads(len(grammars), "test") as threads:
        compiled = list(threads.map(matchers.compile_matcher, grammars))
    assert [matcher.compute_ff_bytes() for matcher in compiled] == [b"a", b"b", b"c", b"d"]
    assert len(indexed) == 1
