"""Inputs in the shapes of real models, on which the tuner and `bench kernels` time the kernels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_kernels.activation import Activation, activated_width
from paceline_kernels.attention.jobs import AttentionJobs, JobPlanner
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.tiles import attention_planner
from paceline_kernels.launch import ceil_div
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Weight
from paceline_kernels.quant.repack import Repacked
from paceline_kernels.tune.weights import PLAIN, WeightFormat, normal

# Timed work cycles through at least this much data, so that L2 cannot hold it.
COLD_BYTES = 256 << 20
MAX_COPIES = 32  # of data so small that a real model's would stay in L2 too


class FusedArguments(NamedTuple):
    """The arguments of `ops.linear` that follow the weight."""

    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None
    residual: Tensor | None = None


class GemmShape(NamedTuple):
    """One linear layer of a model. It either adds to the residual, or may follow a norm."""

    n: int
    k: int
    activation: Activation | None = None
    residual: bool = False
    norm: bool = True
    weight_format: WeightFormat = PLAIN

    @property
    def weight_bytes(self) -> int:
        return self.weight_format.num_bytes(self.n, self.k)

    def random_weight(self, device: torch.device) -> Weight | Repacked:
        return self.weight_format.as_served(self.weight_format.random(self.n, self.k, device=device))

    def fused_arguments(self, m: int, device: torch.device) -> FusedArguments:
        if self.residual:
            return FusedArguments(residual=normal(m, self.n, device=device))
        norm = Norm(normal(self.k, device=device), 1e-5) if self.norm else None
        return FusedArguments(norm=norm, activation=self.activation)


class MoEShape(NamedTuple):
    """The routed experts of one layer, as one GPU holds them."""

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    weight_format: WeightFormat = PLAIN
    activation: Activation = "silu"
    has_bias: bool = False
    num_local_experts: int | None = None  # under expert parallelism

    @property
    def stacks(self) -> dict[str, tuple[int, int, int]]:
        """The shapes of the up and the down weights."""
        held, hidden, width = (
            self.num_local_experts or self.num_experts,
            self.hidden_size,
            self.intermediate_size,
        )
        is_gated = activated_width(2, self.activation) == 1
        return {"up": (held, 2 * width if is_gated else width, hidden), "down": (held, hidden, width)}

    def random_weights(self, device: torch.device) -> ExpertWeights:
        """Return them as a checkpoint's are unpacked."""
        up, down = (self.weight_format.random(*shape, device=device) for shape in self.stacks.values())
        biases = (normal(*shape[:2], device=device, std=0.1) for shape in self.stacks.values())
        return ExpertWeights(up, down, *(biases if self.has_bias else ()))


class ModelShape(NamedTuple):
    hidden_size: int
    intermediate_size: int  # of the MLP, or of one expert
    num_heads: int
    num_kv_heads: int
    vocab_size: int
    num_experts: int = 0
    top_k: int = 0
    head_size: int = 128

    @classmethod
    def of_heads(cls, num_heads: int, num_kv_heads: int, head_size: int) -> "ModelShape":
        """Return a shape of which only the attention is to be timed."""
        return cls(0, 0, num_heads, num_kv_heads, vocab_size=0, head_size=head_size)

    @property
    def moe(self) -> MoEShape:
        return MoEShape(self.hidden_size, self.intermediate_size, self.num_experts, self.top_k)

    @property
    def gemms(self) -> dict[str, GemmShape]:
        """The dense GEMMs of one layer, and the LM head."""
        mlp = {
            "up": GemmShape(2 * self.intermediate_size, self.hidden_size, activation="silu"),
            "down": GemmShape(self.hidden_size, self.intermediate_size, residual=True),
        }
        return {
            "qkv": GemmShape((self.num_heads + 2 * self.num_kv_heads) * self.head_size, self.hidden_size),
            "output": GemmShape(self.hidden_size, self.num_heads * self.head_size, residual=True),
            **({"router": GemmShape(self.num_experts, self.hidden_size)} if self.num_experts else mlp),
            "head": GemmShape(self.vocab_size, self.hidden_size),
        }


MODELS = {
    "llama-8b": ModelShape(
        hidden_size=4096, intermediate_size=14336, num_heads=32, num_kv_heads=8, vocab_size=128256
    ),
    "qwen3-0.6b": ModelShape(
        hidden_size=1024, intermediate_size=3072, num_heads=16, num_kv_heads=8, vocab_size=151936
    ),
    "qwen3-30b-a3b": ModelShape(
        hidden_size=2048,
        intermediate_size=768,
        num_heads=32,
        num_kv_heads=4,
        vocab_size=151936,
        num_experts=128,
        top_k=8,
    ),
}
# Only their attention is timed. Gemma's is that of its global layers.
WIDE_HEADS = {
    "qwen3.5-9b": ModelShape(
        hidden_size=4096,
        intermediate_size=12288,
        num_heads=16,
        num_kv_heads=4,
        vocab_size=248320,
        head_size=256,
    ),
    "gemma-4-26b-a4b": ModelShape(
        hidden_size=2816,
        intermediate_size=2112,
        num_heads=16,
        num_kv_heads=2,
        vocab_size=262144,
        head_size=512,
    ),
}


class AttentionProblem:
    """One step of attention, over sequences whose blocks are shuffled, with the caches of several layers."""

    def __init__(
        self,
        model: ModelShape,
        query_lens: list[int],
        seq_lens: list[int],
        block_size: int,
        device: torch.device,
        fp8_cache: bool = False,
    ) -> None:
        self.model, self.device = model, device
        self.query_lens, self.seq_lens = np.array(query_lens), np.array(seq_lens)
        num_blocks = -(-self.seq_lens // block_size)
        is_allocated = np.arange(ceil_div(num_blocks.max(), 16) * 16) < num_blocks[:, None]
        block_table = np.zeros(is_allocated.shape)
        block_table[is_allocated] = np.random.default_rng(0).permutation(num_blocks.sum())
        positions = np.concatenate(
            [np.arange(end - length, end) for length, end in zip(query_lens, seq_lens, strict=True)]
        )
        self.tokens = PagedTokens(
            request_slots=self._upload(np.arange(len(query_lens)).repeat(query_lens)),
            positions=self._upload(positions),
            block_table=self._upload(block_table),
        )
        # One layer's keys and values.
        self.cache_bytes = 2 * sum(seq_lens) * model.num_kv_heads * model.head_size * (1 if fp8_cache else 2)
        num_layers = min(max(COLD_BYTES // self.cache_bytes, 2), MAX_COPIES)
        page_shape = 2, model.num_kv_heads, block_size, model.head_size
        caches = normal(num_layers, int(num_blocks.sum()), *page_shape, device=device)
        self.caches = (caches.to(torch.float8_e4m3fn) if fp8_cache else caches).unbind()
        self.cache_scales = torch.ones(2, device=device) if fp8_cache else None
        self.qkv = normal(len(positions), model.gemms["qkv"].n, device=device)
        self.queries = self.qkv.view(len(positions), -1, model.head_size)[:, : model.num_heads]
        self.cos_sin = torch.ones(max(seq_lens), model.head_size, device=device)
        self.flops = 4 * int((positions + 1).sum()) * model.num_heads * model.head_size

    def planner(self, invariant: bool = False, max_decode_len: int = 1) -> JobPlanner:
        return attention_planner(
            self.model.num_heads,
            self.model.num_kv_heads,
            self.model.head_size,
            element_size=2,
            cache_element_size=1 if self.cache_scales is not None else 2,
            invariant=invariant,
            max_decode_len=max_decode_len,
        )

    def jobs(self, planner: JobPlanner | None = None) -> list[AttentionJobs]:
        query_lens, seq_lens = self.query_lens, self.seq_lens
        planner = (planner or self.planner()).for_step(query_lens, seq_lens)
        sequences = np.stack([query_lens.cumsum() - query_lens, query_lens, seq_lens])
        is_decode = query_lens <= planner.max_decode_len
        launches = [
            (planner.decode_tile, planner.decode_jobs(*sequences[:, is_decode])),
            (planner.prefill_tile, planner.prefill_jobs(*sequences[:, ~is_decode])),
        ]
        return [AttentionJobs(tile, self._upload(table)) for tile, table in launches if len(table)]

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self.device)


class MoEProblem:
    """Tokens that pass through one MoE layer several times, and are routed anew each time.

    The routing is uniformly random or, if `balanced`, gives the experts their tokens in turn.
    """

    def __init__(
        self, shape: MoEShape, num_tokens: int, device: torch.device, balanced: bool = False
    ) -> None:
        num_experts, num_pairs = shape.num_experts, num_tokens * shape.top_k
        local_experts = range(shape.num_local_experts) if shape.num_local_experts else None
        self.routing = MoERouting(shape.top_k, local_experts=local_experts)
        self.x = normal(num_tokens, shape.hidden_size, device=device)
        self.residual = normal(num_tokens, shape.hidden_size, device=device)
        self.unpacked_weights = unpacked = shape.random_weights(device)
        assert not isinstance(unpacked.up, Repacked) and not isinstance(unpacked.down, Repacked)
        as_served = shape.weight_format.as_served
        self.weights = unpacked._replace(up=as_served(unpacked.up), down=as_served(unpacked.down))

        num_weights = sum(math.prod(stack) for stack in shape.stacks.values())
        self.flops = 2 * num_weights * num_pairs // num_experts
        share_in_use = 1 - (1 - shape.top_k / num_experts) ** num_tokens
        if balanced:
            share_in_use = min(num_pairs / num_experts, 1)
        self.weight_bytes = math.ceil(shape.weight_format.num_bytes(num_weights) * share_in_use)
        num_passes = min(ceil_div(2 * COLD_BYTES, self.weight_bytes), MAX_COPIES)
        self.router_logits = [normal(num_tokens, num_experts, device=device) for _ in range(num_passes)]
        if balanced:
            turns = torch.arange(num_passes * num_pairs, device=device) % num_experts
            for logits, experts in zip(
                self.router_logits, turns.view(num_passes, num_tokens, -1), strict=True
            ):
                logits.scatter_(1, experts, 10.0)


class StepShape(NamedTuple):
    query_lens: list[int]
    seq_lens: list[int]


def chat_lengths(count: int, median: int) -> list[int]:
    return np.random.default_rng(0).lognormal(np.log(median), 0.8, count).clip(8, 2048).astype(int).tolist()


def _decode(seq_lens: list[int]) -> StepShape:
    return StepShape([1] * len(seq_lens), seq_lens)


def _prefill(seq_lens: list[int]) -> StepShape:
    return StepShape(seq_lens, seq_lens)


DECODE_STEPS = {
    "1x384": _decode([384]),
    "1x8192": _decode([8192]),
    "8x8192": _decode([8192] * 8),
    "24 chats": _decode(chat_lengths(24, 400)),
    "32x1024": _decode([1024] * 32),
    "256x640": _decode([640] * 256),
    "400 chats": _decode(chat_lengths(400, 350)),
}
PREFILL_STEPS = {
    "16x512": _prefill([512] * 16),
    "1x8192": _prefill([8192]),
    "32 chats": _prefill(chat_lengths(32, 150)),
}
