"""A front end around a chat template, with a tokenizer of bytes, and ways to play the model behind it."""

import json

import numpy as np
from chat_cases import QUESTION
from scripted import EOS, write_tokenizer

from paceline.config import EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.chat.conversation import Conversation
from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.turn import admit_conversation
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.params import SamplingParams
from paceline.frontend.settings import FrontendConfig
from paceline.matchers import compile_matcher
from paceline.messages import EngineInfo

VOCAB = 320
INFO = EngineInfo("cpu", "float32", vocab_size=VOCAB, max_model_len=2**14, kv_cache_tokens=2**14)


class FrontEnd:
    def __init__(self, folder, source, special=(), tokenizer_config=None, **settings):
        self.backend = write_tokenizer(folder, template=source, special=special)
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | (tokenizer_config or {})))
        self.assets = Assets(EngineConfig(model=str(folder)), FrontendConfig(**settings))
        self.input_processor = InputProcessor(self.assets, INFO, seed=0)
        self.format = self.assets.chat_format

    def admit(self, messages=QUESTION, params=None, **fields):
        params = SamplingParams(max_tokens=None, **params or {})
        return admit_conversation(self.input_processor, Conversation(messages=messages, **fields), params)

    def ids(self, text):
        return self.backend.encode(text, add_special_tokens=False).ids

    def spelled(self, text):
        """Return `text` a character at a time, with none of its tags as one token."""
        return [id for character in text for id in self.ids(character)]

    def allows(self, turn, text):
        """Return whether the grammar lets the model write `text`, or these ids, and stop."""
        matcher = _matcher(turn)
        for token in [*(self.ids(text) if isinstance(text, str) else text), EOS]:
            if token not in _allowed(matcher):
                return False
            matcher.consume_token(token)
        return True

    def play(self, turn, text, index=0):
        """Generate `text` token by token, and return the message that a streaming client would get."""
        sequence, events = turn.sequences[index], []
        for token in [*self.ids(text), EOS]:
            sequence.push(token, None)
            events += turn.parsers[index].feed(sequence.texts[-1], last=token == EOS)
        return as_message(events)


def sample(turn, index, rng, weights):
    """Generate one choice as a model would that draws every token from `weights`, under the real masks."""
    sequence, matcher = turn.sequences[index], _matcher(turn)
    while not sequence.finish_reason:
        allowed = _allowed(matcher)
        assert not matcher.is_error(), (matcher.get_error(), sequence.text)
        totals = weights[allowed].cumsum()
        token = int(allowed[totals.searchsorted(rng.random() * totals[-1])])
        matcher.consume_token(token)
        sequence.push(token, None)
    return sequence


def _matcher(turn):
    return compile_matcher(turn.sequences[0].request.logits_processors.grammar).deep_copy()


def _allowed(matcher):
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little").nonzero()[0]
