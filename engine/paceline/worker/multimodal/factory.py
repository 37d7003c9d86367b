"""Chooses the encoder runner for a model."""

from torch import Tensor

from paceline.config import EngineConfig
from paceline.models.interfaces import Model, SupportsMultimodal
from paceline.step import Limits
from paceline.worker.kv_cache import KVCache
from paceline.worker.multimodal.cross_attention import CrossAttentionEncoderRunner
from paceline.worker.multimodal.encoder_cache import EncoderCache
from paceline.worker.multimodal.encoder_runner import EncoderRunner
from paceline.worker.multimodal.images import ImageEncoderRunner
from paceline.worker.slots import DeviceSlots


def make_encoder_runner(
    model: Model, kv_cache: KVCache, slots: DeviceSlots, limits: Limits, hidden: Tensor, config: EngineConfig
) -> EncoderRunner | None:
    if not isinstance(model, SupportsMultimodal):
        return None
    cache = EncoderCache(model.media_encoder, hidden, config.batch_invariant)
    if model.media_encoder.kind == "image":
        return ImageEncoderRunner(cache, limits, hidden)
    return CrossAttentionEncoderRunner(cache, kv_cache, slots)
