"""Run a checkpoint's own transformers processor on one image, for a model that has no file of ours.

The front end runs it on each request's images. The worker runs it to learn what the model's tower takes.
"""

import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL import Image

PROCESSOR_FILES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)


class ImageInputs(NamedTuple):
    """An image's span runs from its first placeholder to its last, and covers any text between its tiles."""

    text_before: str
    length: int  # of the span
    text_after: str
    pixel_values: np.ndarray
    integers: tuple[int, ...]  # the processor's other tensors, token ids among them: see `unpack`


class CheckpointProcessor:
    def __init__(self, folder: Path) -> None:
        """Raises whatever transformers does, if the files or a library are missing."""
        from PIL import Image
        from transformers import AutoConfig, AutoProcessor

        self._processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.placeholder_id: int = AutoConfig.from_pretrained(folder, trust_remote_code=False).image_token_id
        self.placeholder: str = self._processor.tokenizer.convert_ids_to_tokens(self.placeholder_id)
        self.token = str(self._processor.image_token)  # what a chat template writes for an image
        others = self._run(Image.new("RGB", (64, 64)))[1]
        self._dtypes = {name: tensor.dtype for name, tensor in others.items()}
        if floats := [name for name, dtype in self._dtypes.items() if dtype.kind == "f"]:
            raise ValueError(f"its processor makes {floats[0]} beside pixel_values")

    def __call__(self, image: "Image.Image", text: str = "") -> ImageInputs:
        """`text` follows the image."""
        pixel_values, others = self._run(image, text)
        ids = others["input_ids"][0]
        span = self.span(ids)
        before, after = (
            self._processor.tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (ids[: span.start], ids[span.stop :])
        )
        integers: list[int] = []
        for tensor in map(others.__getitem__, self._dtypes):
            integers += tensor.ndim, *tensor.shape, *tensor.astype(np.int64).ravel().tolist()
        return ImageInputs(before, span.stop - span.start, after, pixel_values, tuple(integers))

    def unpack(self, integers: Sequence[int]) -> dict[str, np.ndarray]:
        """Return the tensors by name. Each was packed as its `ndim`, its shape and its values."""
        rest, tensors = iter(integers), {}
        for name, dtype in self._dtypes.items():
            shape = list(islice(rest, next(rest)))
            tensors[name] = np.fromiter(islice(rest, math.prod(shape)), dtype).reshape(shape)
        return tensors

    def span(self, ids: np.ndarray) -> slice:
        placeholders = np.flatnonzero(ids == self.placeholder_id)
        if not len(placeholders):
            raise ValueError("the processor gives it no tokens")
        return slice(int(placeholders[0]), int(placeholders[-1]) + 1)

    def _run(self, image: "Image.Image", text: str = "") -> tuple[np.ndarray, dict[str, np.ndarray]]:
        output = self._processor(
            images=[image], text=[self.token + text], add_special_tokens=False, return_tensors="pt"
        )
        tensors = {name: np.asarray(value) for name, value in output.items() if name != "attention_mask"}
        return tensors.pop("pixel_values"), tensors
