"""What a model must provide, and the optional features that it can declare.

A feature of a built model is a protocol, to test with `isinstance`. A feature that must be known before
any weights load is a base class of the family, to test with `supports_lora` or `supports_parallelism`.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.recurrent.base import RecurrentLayer
from paceline.layers.towers import MediaEncoder
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class Model(Protocol):
    """A decoder that the model runner can run. Plugins implement it without subclassing it."""

    @property
    def attentions(self) -> Sequence[Attention]:
        """Every attention layer, so that the worker can give each its KV cache."""

    def forward(self, batch: Batch) -> Tensor:
        """Run the decoder, and return the hidden states of the tokens that `batch.keep_wanted` keeps."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the final norm and the LM head to hidden states from `forward`."""


# Builds a model from its transformers config, its checkpoint and the longest context. Usually a class.
Family = Callable[[ModelConfig, Source, int], Model]


def is_capturable(model: Model) -> bool:
    """Return whether the model may run in a CUDA graph. It opts out by setting `capturable = False`."""
    return getattr(model, "capturable", True)


@runtime_checkable
class HasRecurrentState(Protocol):
    """A hybrid model: some of its layers keep a state in place of a KV cache, and are not in `attentions`."""

    recurrent_layers: Sequence[RecurrentLayer]


@runtime_checkable
class SupportsMultimodal(Protocol):
    """A model that takes images or audio, which its encoder turns into embeddings."""

    media_encoder: MediaEncoder


@runtime_checkable
class SupportsPooling(Protocol):
    """A decoder whose hidden states can be pooled into an embedding or a score."""

    def final_norm(self, hidden: Tensor) -> Tensor:
        """Apply the norm that comes before the LM head to hidden states from `forward`."""


@runtime_checkable
class SupportsAuxHiddenStates(Protocol):
    """A target model that gives a draft head what it reads: hidden states, embeddings and the LM head."""

    config: ModelConfig  # of the language model
    vocabulary: Vocabulary

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Look tokens up in the embedding table, without any scaling that the model then applies."""

    def record_aux_hidden_states(self, layers: Sequence[int], out: Tensor) -> None:
        """Make every later forward pass copy the input of block `layers[i]` into `out[:tokens, i]`.

        The index after the last block's stands for that block's output, before the final norm.
        """


@runtime_checkable
class SupportsPipeline(Protocol):
    """A model that can run as one stage of a pipeline, holding only that stage's blocks."""

    def forward_stage(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Run this stage's blocks on the previous stage's output, or on the embeddings if `hidden` is None.

        `hidden` is overwritten. The last stage returns what `Model.forward` does, and any other stage the
        hidden states of every token.
        """


class SupportsLoRA:
    """Base class of a family whose linear layers take LoRA adapters. Subclasses inherit the feature."""


class SupportsParallelism:
    """Base class of a family that runs under tensor, expert and pipeline parallelism.

    A family must list it among its own bases. Inheriting it is not enough, because a subclass may load
    tensors of its own without sharding them.
    """


def supports_lora(family: Family) -> bool:
    return isinstance(family, type) and issubclass(family, SupportsLoRA)


def supports_parallelism(family: Family) -> bool:
    return isinstance(family, type) and SupportsParallelism in family.__bases__
