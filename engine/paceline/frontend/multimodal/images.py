"""Turns a prompt's images into placeholder tokens and an encoder's inputs, as the model's processor does."""

import io
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image, ImageOps

from paceline.config import ConfigError
from paceline.frontend.multimodal.fetching import fetch, refuse_image
from paceline.frontend.multimodal.media import as_media
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import EngineInfo, Media

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # some of Pillow's others start programs


class Images(ABC):
    token: str  # a chat template writes it once for each image
    processor_class: str  # in transformers
    options: tuple[str, ...]  # the settings of the processor that leave the encoder's shapes alone

    def __init__(self, folder: Path, tokenizer: Tokenizer, config: FrontendConfig) -> None:
        import transformers

        self._config = config
        self._token_id = tokenizer.token_id(self.token)
        if self._token_id is None:
            raise ConfigError(f"{tokenizer.path} has no token {self.token}")
        if unknown := config.mm_processor_kwargs.keys() - set(self.options):
            raise ConfigError(f"mm_processor_kwargs takes {', '.join(self.options)}, not {min(unknown)}")
        try:
            kind = getattr(transformers, self.processor_class)
            self._processor = kind.from_pretrained(folder, **config.mm_processor_kwargs)
            self._process(Image.new("RGB", (256, 8)), 1)  # so that bad settings show at the start
        except Exception as error:  # the library raises many kinds
            raise ConfigError(f"the image processor of {folder} cannot run: {error}") from None

    @abstractmethod
    def _process(self, image: Image.Image, longest: int) -> tuple[str, list[Media]]:
        """The text that takes the place of `token`, and an input for each run of `token` in it."""

    def expand(self, prompt: str, sources: list[Any], info: EngineInfo) -> tuple[str, list[Media]]:
        """The prompt with every image's placeholders. A source is a URL or a Pillow image."""
        if len(sources) > (most := self._config.max_images):
            raise RequestError(f"A prompt may have at most {most} images, not {len(sources)}.", "messages")
        text, *tails = prompt.split(self.token)
        if len(tails) != len(sources):
            counts = f"{len(sources)} images, but holds {self.token} {len(tails)} times"
            raise RequestError(f"The prompt has {counts}. Its own text may not spell that token.", "messages")
        media: list[Media] = []
        for source, tail in zip(sources, tails, strict=True):
            image = open_image(source, self._config)
            try:
                placeholders, inputs = self._process(image, info.max_media_length)
            except ValueError as error:  # such as for a very narrow image
                refuse_image(str(error))
            text, media = text + placeholders + tail, media + inputs
            if (length := inputs[0].length) > info.max_media_length:
                refuse_image(f"it takes {length} tokens, and the limit for one is {info.max_media_length}")
            if sum(each.length for each in media) > info.max_model_len:
                refuse_image(f"the images alone exceed the maximum context length of {info.max_model_len}")
        return text, media

    def place(self, token_ids: list[int], media: list[Media]) -> tuple[Media, ...]:
        """`media`, with where each one's placeholders start."""
        places, placed = [at for at, id in enumerate(token_ids) if id == self._token_id], []
        if len(places) != sum(each.length for each in media):
            raise RequestError("truncate_prompt_tokens would cut an image.", "truncate_prompt_tokens")
        for each in media:
            placed.append(replace(each, start=places[0]))
            del places[: each.length]
        return tuple(placed)


class TiledImages(Images):
    """SmolVLM sees an image as square tiles, and then once as a whole."""

    token = "<image>"
    processor_class = "Idefics3ImageProcessorPil"
    options = ("size", "do_image_splitting")

    def _process(self, image: Image.Image, longest: int) -> tuple[str, list[Media]]:
        made = self._processor([[image]], return_row_col_info=True, do_pad=False)
        rows, columns = (range(1, 1 + int(made[name][0][0])) for name in ("rows", "cols"))
        edge, run = "<fake_token_around_image>", self.token * longest
        lines = ["".join(f"{edge}<row_{row}_col_{column}>{run}" for column in columns) for row in rows]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        inputs = [as_media(tile, longest) for tile in made["pixel_values"][0]]
        return f"{tiles}{edge}<global-img>{run}{edge}", inputs


class PatchedImages(Images):
    """Qwen2.5-VL sees an image near its own size, as a grid of patches."""

    token = "<|image_pad|>"
    processor_class = "Qwen2VLImageProcessorPil"
    options = ("min_pixels", "max_pixels")

    def _process(self, image: Image.Image, longest: int) -> tuple[str, list[Media]]:
        made = self._processor([image])
        patches, grid = np.asarray(made["pixel_values"]), tuple(map(int, made["image_grid_thw"][0]))
        length = len(patches) // self._processor.merge_size**2
        return self.token * length, [as_media(patches, length, grid)]


def open_image(source: Any, config: FrontendConfig) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, and over white where it is transparent."""
    if not isinstance(source, str | Image.Image):
        refuse_image("it must be given as a URL")
    given = io.BytesIO(fetch(source, config)) if isinstance(source, str) else source
    try:
        image = Image.open(given, formats=FORMATS) if isinstance(given, io.BytesIO) else given
        if not 0 < image.width * image.height <= config.max_image_pixels:  # known before it is decoded
            raise ValueError(
                f"it has {image.width} by {image.height} pixels, of {config.max_image_pixels} allowed"
            )
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        refuse_image(f"its format is none of {', '.join(FORMATS)}")
    except Exception as error:  # decoders raise many kinds
        refuse_image(str(error))
