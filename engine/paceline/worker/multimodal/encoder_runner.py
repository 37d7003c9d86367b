"""The interface of what runs a model's encoder, before the decoder's forward pass."""

from abc import ABC, abstractmethod

import msgspec
from torch import Tensor

from paceline.layers.batch import ImageEmbeddings
from paceline.messages import EngineInfo
from paceline.step import SchedulerOutput
from paceline.worker.multimodal.encoder_cache import EncoderCache


class EncoderRunner(ABC):
    def __init__(self, cache: EncoderCache) -> None:
        self._cache = cache

    def describe(self, info: EngineInfo) -> EngineInfo:
        encoder = self._cache.encoder
        media = None if encoder.kind == "text" else encoder.kind
        return msgspec.structs.replace(info, media=media, max_media_length=encoder.largest.length)

    def clear_cache(self) -> None:
        """Forget the encoder's outputs, as after its weights have changed."""
        self._cache.clear()

    @abstractmethod
    def prepare(self, step: SchedulerOutput) -> None:
        """Encode the media that the step reaches, and put the results where the decoder reads them."""

    def image_embeddings(self, token_slots: Tensor) -> ImageEmbeddings | None:
        """Return what replaces the step's embeddings. It runs in CUDA graphs, on fixed buffers."""
        return None

    @abstractmethod
    def dummy_run(self) -> None:
        """Encode the largest input, to compile its kernels and to measure its memory."""
