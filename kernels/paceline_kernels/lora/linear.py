"""A linear layer under multi-LoRA: each token adds the output of the adapter in its LoRA slot."""

from torch import Tensor

from paceline_kernels.activation import Activation, activation_reference
from paceline_kernels.gemm.gemm import gemm_triton
from paceline_kernels.gemm.linear import linear_reference
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import gemm_kind, linear_tile
from paceline_kernels.language import tl
from paceline_kernels.launch import power_of_two
from paceline_kernels.lora.expand import ExpandArgs, lora_expand_triton
from paceline_kernels.lora.shrink import lora_shrink_triton
from paceline_kernels.lora.weights import NO_SLOT, LoRAWeights
from paceline_kernels.quant.layout import Weight


def add_lora_reference(
    y: Tensor,
    x: Tensor,
    lora_slots: Tensor,
    lora: LoRAWeights,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    """Return activation(y + B @ A @ x) with each token's adapter. With no activation, it overwrites `y`."""
    for slot in set(lora_slots.tolist()) - {NO_SLOT}:
        lora_a, lora_b = lora.lora_a[slot], lora.lora_b[slot]
        slot_tokens = (lora_slots == slot).nonzero()[:, 0]
        for tokens in slot_tokens.split(1) if invariant else [slot_tokens]:
            shrunk = (x.index_select(0, tokens) @ lora_a.flatten(0, 1).T).unflatten(1, (len(lora_a), -1))
            own_slices = lora.output_slices.long().expand(len(tokens), 1, -1)
            y.index_add_(0, tokens, (shrunk @ lora_b.T).gather(1, own_slices)[:, 0])
    return activation_reference(y, activation) if activation else y


def lora_linear_reference(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    lora_slots: Tensor,
    lora: LoRAWeights,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """Apply a linear layer and its adapters. On a GPU, fusing them saves a launch and a pass over memory."""
    y = linear_reference(x, weight, bias, None, None, residual, invariant)
    return add_lora_reference(y, x, lora_slots, lora, activation, invariant)


def _shrink(x: Tensor, lora_slots: Tensor, lora: LoRAWeights, invariant: bool) -> ExpandArgs:
    """Launch the shrink, and return the arguments of the expand.

    A short step waits on latency, so it splits K and expands many slots at once. A long step is bound by
    memory, and its tokens come in runs of one adapter.
    """
    num_slots, num_slices, rank, _ = lora.lora_a.shape
    max_split_k = 8 if len(x) <= 256 and not invariant else 1
    max_block_r = 256 // x.element_size() if len(x) <= 64 and not invariant else 16
    return ExpandArgs(
        shrunk=lora_shrink_triton(x, lora_slots, lora.lora_a, max_split_k),
        lora_slots=lora_slots,
        lora_b=lora.lora_b,
        output_slices=lora.output_slices,
        RANK=tl.constexpr(rank),
        NUM_SLICES=tl.constexpr(num_slices),
        BLOCK_R=tl.constexpr(min(rank * power_of_two(num_slots), max_block_r)),
    )


def add_lora_triton(
    y: Tensor,
    x: Tensor,
    lora_slots: Tensor,
    lora: LoRAWeights,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    return lora_expand_triton(y, _shrink(x, lora_slots, lora, invariant), activation)


def lora_linear_triton(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    lora_slots: Tensor,
    lora: LoRAWeights,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    # Only the GEMM kernel can fuse the expand, and the batch-invariant tiles are always its own. In 16 bits
    # they are also the faster here, as they leave a multiprocessor room to overlap the shrink.
    m, (n, k), kind = max(len(x), 2), weight.shape, gemm_kind(weight, x.dtype)
    tile = linear_tile(m, n, k, kind, invariant or kind == "16-bit")
    if not isinstance(tile, GemmTile):
        tile = linear_tile(m, n, k, kind, True)
    assert isinstance(tile, GemmTile)
    expand = _shrink(x, lora_slots, lora, invariant)
    return gemm_triton(x, weight, bias, None, activation, residual, tile._replace(persistent=False), expand)
