"""Images for a model on the transformers back end, through the checkpoint's own processor."""

import logging
from pathlib import Path

from PIL import Image

from paceline.config import ConfigError
from paceline.frontend.multimodal.image_processors import ImageProcessor
from paceline.frontend.multimodal.images import check_aspect_ratio
from paceline.frontend.multimodal.media import as_media
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import Media
from paceline.weights.image_inputs import CheckpointProcessor

log = logging.getLogger("paceline")


class AutoImageProcessor(ImageProcessor):
    """An image is one span of placeholders. The worker fills in the embeddings of any text between tiles."""

    def __init__(self, processor: CheckpointProcessor, tokenizer: Tokenizer, config: FrontendConfig) -> None:
        if config.mm_processor_kwargs:
            raise ConfigError(
                f"mm_processor_kwargs takes nothing for this model, not {min(config.mm_processor_kwargs)}"
            )
        self._processor, self._config = processor, config
        self.token, self.span_tokens = processor.token, (processor.placeholder,)
        self.span_ids = {tokenizer.token_id(processor.placeholder)}

    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        # CLIP's processor scales the short side up before it crops, so a thin strip would take gigabytes.
        check_aspect_ratio(*image.size)
        inputs = self._processor(image)
        text = inputs.text_before + self._processor.placeholder * inputs.length + inputs.text_after
        return text, [as_media(inputs.pixel_values, inputs.length, grid=inputs.integers)]


def load_auto_processor(folder: Path, tokenizer: Tokenizer, config: FrontendConfig) -> ImageProcessor | None:
    """Return None if the processor cannot run. The worker then fails alike, and says why in the log."""
    try:
        processor = CheckpointProcessor(folder)
    except Exception:  # the library raises many kinds
        log.debug("the checkpoint's processor cannot run", exc_info=True)
        return None
    return AutoImageProcessor(processor, tokenizer, config)
