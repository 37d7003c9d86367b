"""What BART and T5 share: one vocabulary for both halves, and an encoder of text."""

from collections.abc import Callable

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.encoder_only import Prompts
from paceline.layers.embedding import Vocabulary, load_embedding
from paceline.layers.towers import MediaEncoder, dummy_media
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

MAX_BATCH_TOKENS = 4096  # of the prompts that the encoder takes at once


def require_model_type(config: ModelConfig, model_type: str) -> None:
    """Some checkpoints of related models, such as mBART and mT5, name these architectures."""
    if config.model_type != model_type:
        raise ConfigError(
            f"{config.architectures[0]} needs the model_type {model_type}, not {config.model_type}"
        )


def text_encoder(encode: Callable[[Prompts], Tensor], context: int) -> MediaEncoder:
    """Describe an encoder whose prompts may be as long as the decoder's context."""
    return MediaEncoder(
        "text",
        encode,
        dummy_media(context, shape=()),
        max_batch_size=max(MAX_BATCH_TOKENS // context, 1),
        max_batch_tokens=MAX_BATCH_TOKENS,
    )


def load_vocabularies(
    config: ModelConfig, source: Source, prefix: str, ties_head: bool
) -> tuple[Callable[[Tensor], Tensor], Vocabulary]:
    """Return the encoder's embedding, and the decoder's with its LM head.

    They are usually one matrix, which a checkpoint may store under any of three names, or under several.
    """
    shared, encoder, decoder = (
        prefix + name for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
    )

    def stored_as(*names: str) -> str:
        return next((name for name in names if f"{name}.weight" in source), shared)

    of_encoder, of_decoder = stored_as(encoder, shared, decoder), stored_as(decoder, shared, encoder)
    source.skip_modules(shared, encoder, decoder)
    size, hidden = config.vocab_size, config.d_model
    vocabulary = Vocabulary(source, size, hidden, of_decoder, "lm_head", ties_head)
    checkpoint, embedding = source.checkpoint, f"{of_decoder}.weight"
    if of_encoder != of_decoder and (
        not config.tie_word_embeddings or checkpoint.differ(f"{of_encoder}.weight", embedding)
    ):
        return load_embedding(source, of_encoder, size, hidden), vocabulary
    for name in (shared, encoder, decoder):
        checkpoint.plan.tie(f"{name}.weight", embedding)
    return vocabulary.embed, vocabulary
