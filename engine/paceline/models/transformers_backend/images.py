"""Images on the transformers back end.

The model's own forward pass runs on one image and its placeholders, and is stopped as it enters the decoder.
The embeddings that it has made by then are the image's. So any tower, projector and way of tiling will do,
if the decoder then treats those embeddings as it does text.
"""

import inspect
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from paceline.layers.towers import MediaEncoder, dummy_media
from paceline.models.transformers_backend.loading import CheckpointLayers
from paceline.models.transformers_backend.wrapper import ModelWrapper
from paceline.weights.hub import fetch_files
from paceline.weights.image_inputs import PROCESSOR_FILES, CheckpointProcessor
from paceline.weights.source import Source

log = logging.getLogger("paceline")

LARGE_IMAGE = 4096, 4096  # processors scale this down to their most tokens, or nearly
PLAIN_POSITIONS = ("position_ids", "cache_position")


class _DecoderReached(Exception):
    """Ends the forward pass, with the decoder's keyword arguments."""


class ImageEmbedder:
    def __init__(self, wrapper: ModelWrapper, processor: CheckpointProcessor, source: Source) -> None:
        self._wrapper, self._processor, self._device = wrapper, processor, source.device

    def encode(self, images: Tensor, integers: tuple[int, ...]) -> Tensor:
        """`integers` are those of `ImageInputs`, which travel as the item's grid."""
        inputs = self._processor.unpack(integers)
        span = self._processor.span(inputs["input_ids"][0])
        return torch.stack(
            [self._decoder_inputs(image, inputs)["inputs_embeds"][0, span] for image in images]
        )

    def check(self, pixel_values: np.ndarray, integers: tuple[int, ...]) -> None:
        """Raise a ValueError unless the image changes only its placeholders' embeddings."""
        inputs = self._processor.unpack(integers)
        pixels = torch.tensor(pixel_values, dtype=self._wrapper.dtype, device=self._device)
        arguments = self._decoder_inputs(pixels, inputs)
        ids = torch.tensor(inputs["input_ids"], device=self._device)
        is_text, embeddings = ids != self._processor.placeholder_id, arguments.pop("inputs_embeds")
        if not torch.equal(embeddings[is_text], self._wrapper.model.get_input_embeddings()(ids[is_text])):
            raise ValueError("an image changes the embeddings of its text")
        positions = torch.arange(ids.shape[1], device=self._device)
        for name in inspect.signature(self._wrapper.decoder.forward).parameters:
            value = arguments.get(name)
            is_plain = (
                name in PLAIN_POSITIONS and value is not None and torch.equal(value.squeeze(0), positions)
            )
            if isinstance(value, Tensor | dict | list | tuple) and not is_plain:
                raise ValueError(f"with an image, its decoder takes {name} of its own")

    def _decoder_inputs(self, pixel_values: Tensor, inputs: dict[str, np.ndarray]) -> dict[str, Any]:
        def stop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            raise _DecoderReached(kwargs)

        tensors = {name: torch.tensor(value, device=self._device) for name, value in inputs.items()}
        with self._wrapper.decoder.register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self._wrapper.model(pixel_values=pixel_values, **tensors, use_cache=False)
            except _DecoderReached as reached:
                return reached.args[0]
        raise ValueError("it never calls its decoder")


def load_image_encoder(
    wrapper: ModelWrapper, layers: CheckpointLayers, source: Source, context: int
) -> MediaEncoder | None:
    """Load the vision tower. If images would not be served as transformers does, say why and return None."""
    from PIL import Image

    try:
        processor = CheckpointProcessor(
            fetch_files(source.config.model, source.config.revision, PROCESSOR_FILES)
        )
        small = processor(Image.new("RGB", (64, 64), "grey"), text="What is this?")
        large = processor(Image.new("RGB", LARGE_IMAGE))
        layers.load_towers()
        _give_towers_their_own_attention(wrapper)
        embedder = ImageEmbedder(wrapper, processor, source)
        embedder.check(small.pixel_values, small.integers)
    except Exception as error:  # the model's code may raise anything
        layers.drop_towers()
        log.warning("the model serves text only, and no images: %.300s", " ".join(str(error).split()))
        return None
    # An image in other proportions may take more tokens than the square one.
    longest = min(2 * large.length, context)
    return MediaEncoder(
        "image", embedder.encode, dummy_media(longest, large.pixel_values.shape, large.integers)
    )


def _give_towers_their_own_attention(wrapper: ModelWrapper) -> None:
    for name, module in wrapper.model.named_modules():
        is_outside_text = isinstance(module, PreTrainedModel) and not wrapper.is_text(name)
        if is_outside_text and wrapper.decoder not in module.modules():
            module.config._attn_implementation = "sdpa" if module._supports_sdpa else "eager"
