"""The base of vision-language models, in which image embeddings replace placeholder tokens."""

from typing import ClassVar

from paceline.layers.towers import MediaEncoder
from paceline.models.llama import Llama
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class VisionLanguageModel(Llama):
    """Adds a vision tower to the decoder that follows it among a family's bases.

    The decoder is built from the `text_config`. Under --language-model-only it is all that is loaded.
    """

    # The types of `text_config` that the decoder implements, where the architecture allows any.
    text_model_types: ClassVar[tuple[str, ...] | None] = None
    vision_modules: ClassVar[tuple[str, ...]] = ()  # the checkpoint's modules that only images need
    unused_modules: ClassVar[tuple[str, ...]] = ()  # those of inputs that the family does not take

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        text = config.get_text_config()
        # Which of the two configs holds this setting depends on the version of transformers that wrote them.
        # The inner one may be only a default, so it yields to a stored LM head.
        outer, inner = (getattr(part, "tie_word_embeddings", False) for part in (config, text))
        text.tie_word_embeddings = outer or (inner and "lm_head.weight" not in source)
        super().__init__(text, source, context)

        is_nested = self.decoder.prefix in ("model.language_model.", "model.text_model.")
        beside_decoder = (source / "model" if is_nested else source).without_online_quantization()
        beside_decoder.skip_modules(*self.unused_modules)
        if (
            self.vision_modules
            and getattr(config, "vision_config", None)
            and not source.config.language_model_only
        ):
            self.media_encoder = self.load_vision(config, beside_decoder, context)
        else:
            beside_decoder.skip_modules(*self.vision_modules)

    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        """Load the `vision_modules`, which lie directly under `source`. `config` is the whole model's."""
        raise NotImplementedError
