"""Turns a prompt's images into placeholder tokens and encoder inputs, as the model's own processor does."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image

from paceline.config import ConfigError
from paceline.frontend.multimodal.images import open_image, refuse_image
from paceline.frontend.multimodal.media import as_media
from paceline.frontend.multimodal.placeholders import split_at_placeholders
from paceline.frontend.multimodal.video_options import VIDEO_ONLY_OPTIONS
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import EngineInfo, Media

_TEXT_ONLY = "--language-model-only serves the model without images"


class ImageProcessor(ABC):
    token: str  # a chat template writes it once for each image
    span_tokens: tuple[str, ...]  # what an encoder input spans in the prompt: its placeholder comes first
    transformers_class: str
    allowed_kwargs: tuple[str, ...]  # the processor's settings that do not change the encoder's shapes
    video_kwargs: tuple[str, ...] = ()  # further settings, which are for the family's video processor

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        config: FrontendConfig,
        model_config: dict[str, Any],
    ) -> None:
        import transformers

        self._config, self._model_config = config, model_config
        for token in (self.token, *self.span_tokens):
            if tokenizer.token_id(token) is None:
                raise ConfigError(f"{tokenizer.path} has no token {token}; {_TEXT_ONLY}")
        self.span_ids = {tokenizer.token_id(token) for token in self.span_tokens}
        if unknown := config.mm_processor_kwargs.keys() - {*self.allowed_kwargs, *self.video_kwargs}:
            allowed = ", ".join(self.allowed_kwargs + self.video_kwargs) or "nothing for this model"
            raise ConfigError(f"mm_processor_kwargs takes {allowed}, not {min(unknown)}")
        kwargs = {
            name: value for name, value in config.mm_processor_kwargs.items() if name in self.allowed_kwargs
        }
        try:
            processor_class = getattr(transformers, self.transformers_class)
            self._processor = processor_class.from_pretrained(folder, **kwargs)
            self._process(Image.new("RGB", (256, 8)), 1)  # so that bad settings show at the start
        except Exception as error:  # the library raises many kinds
            raise ConfigError(f"the image processor of {folder} cannot run: {error}; {_TEXT_ONLY}") from None

    @abstractmethod
    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        """Return the text that replaces the image's `token`, and an encoder input for each span in it."""

    def expand_prompt(self, prompt: str, sources: list[Any], info: EngineInfo) -> tuple[str, list[Media]]:
        """Return the prompt with every placeholder, and the encoder inputs of these URLs or images."""
        limit = self._config.max_images
        text, *texts_after = split_at_placeholders(prompt, self.token, len(sources), limit, "images")
        for token in self.span_tokens:
            if token != self.token and token in prompt:
                raise RequestError(f"A prompt with images may not spell the token {token}.", "messages")
        media: list[Media] = []
        for source, text_after in zip(sources, texts_after, strict=True):
            image = open_image(source, self._config)
            try:
                placeholders, inputs = self._process(image, info.max_media_length)
            except ValueError as error:  # such as for a very narrow image
                refuse_image(str(error))
            text += placeholders + text_after
            media += inputs
            if (length := inputs[0].length) > info.max_media_length:
                refuse_image(f"it takes {length} tokens, and the limit for one is {info.max_media_length}")
            if sum(each.length for each in media) > info.max_model_len:
                refuse_image(f"the images alone exceed the maximum context length of {info.max_model_len}")
        return text, media


class Idefics3ImageProcessor(ImageProcessor):
    """SmolVLM sees an image as square tiles, and then once as a whole. Each has `max_media_length` tokens."""

    token = "<image>"
    span_tokens = (token,)
    transformers_class = "Idefics3ImageProcessorPil"
    allowed_kwargs = ("size", "do_image_splitting")

    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        output = self._processor([[image]], return_row_col_info=True, do_pad=False)
        rows = range(1, 1 + int(output["rows"][0][0]))
        columns = range(1, 1 + int(output["cols"][0][0]))
        edge, placeholders = "<fake_token_around_image>", self.token * max_media_length
        lines = [
            "".join(f"{edge}<row_{row}_col_{column}>{placeholders}" for column in columns) for row in rows
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        inputs = [as_media(tile, max_media_length) for tile in output["pixel_values"][0]]
        return f"{tiles}{edge}<global-img>{placeholders}{edge}", inputs


class Qwen2VLImageProcessor(ImageProcessor):
    """Qwen2-VL and its successors see an image near its own size, as a grid of patches."""

    token = "<|image_pad|>"
    span_tokens = (token,)
    transformers_class = "Qwen2VLImageProcessorPil"
    allowed_kwargs = ("min_pixels", "max_pixels")
    video_kwargs = VIDEO_ONLY_OPTIONS

    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        output = self._processor([image])
        patches = np.asarray(output["pixel_values"])
        grid = tuple(map(int, output["image_grid_thw"][0]))
        num_tokens = len(patches) // self._processor.merge_size**2
        return self.token * num_tokens, [as_media(patches, num_tokens, grid)]


class PixtralImageProcessor(ImageProcessor):
    """Mistral 3 sees an image near its own size, as rows of tokens that each end in a text token."""

    token = "[IMG]"
    span_tokens = (token, "[IMG_BREAK]", "[IMG_END]")
    transformers_class = "PixtralImageProcessorPil"
    allowed_kwargs = ("size",)

    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        vision = self._model_config.get("vision_config", {})
        token_pixels = vision.get("patch_size", 14) * self._model_config.get("spatial_merge_size", 2)
        pixels = np.asarray(self._processor([image], patch_size=token_pixels)["pixel_values"][0])
        if max(pixels.shape) > (longest := vision.get("image_size", 1540)):
            raise ValueError(f"the processor's size leaves a side longer than the model's {longest} pixels")
        rows, columns = (side // token_pixels for side in pixels.shape[1:])
        text = "[IMG_BREAK]".join([self.token * columns] * rows) + "[IMG_END]"
        return text, [as_media(pixels, rows * (columns + 1))]


class Gemma3ImageProcessor(ImageProcessor):
    """Gemma 3 sees an image as one square, of a fixed number of tokens."""

    token = "<start_of_image>"
    span_tokens = ("<image_soft_token>",)
    transformers_class = "Gemma3ImageProcessorPil"
    allowed_kwargs = ()

    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        pixels = np.asarray(self._processor([image], do_pan_and_scan=False)["pixel_values"][0])
        num_tokens = self._model_config.get("mm_tokens_per_image", 256)
        text = f"\n\n{self.token}{self.span_tokens[0] * num_tokens}<end_of_image>\n\n"
        return text, [replace(as_media(pixels, num_tokens), indivisible=True)]


class Gemma4ImageProcessor(ImageProcessor):
    """Gemma 4 scales an image, in its own proportions, to at most `max_soft_tokens` tokens."""

    token = "<|image|>"
    span_tokens = (token,)
    transformers_class = "Gemma4ImageProcessorPil"
    allowed_kwargs = ("max_soft_tokens",)

    def _process(self, image: Image.Image, max_media_length: int) -> tuple[str, list[Media]]:
        output = self._processor([image])
        columns, rows = (int(last) + 1 for last in np.asarray(output["image_position_ids"][0]).max(0))
        patches = np.asarray(output["pixel_values"][0])[: rows * columns]  # without the padding
        num_tokens = int(output["num_soft_tokens_per_image"][0])
        media = replace(as_media(patches, num_tokens, (1, rows, columns)), indivisible=True)
        return f"<|image>{self.token * num_tokens}<image|>", [media]
