"""The layout of one layer's LoRA weights on the device."""

from typing import NamedTuple

from torch import Tensor

NO_SLOT = -1  # the LoRA slot of a token that has no adapter


class LoRAWeights(NamedTuple):
    """The A and B matrices of one layer, for the adapter in each LoRA slot.

    A fused layer has several slices, such as q, k and v, each with an A of its own. The rank is a power of
    two from 16, and smaller adapters are padded with zeros.
    """

    lora_a: Tensor  # [slots, slices, rank, K]
    lora_b: Tensor  # [slots, N, rank], already multiplied by the adapter's scaling
    output_slices: Tensor  # [N], int32: the slice that each output belongs to
