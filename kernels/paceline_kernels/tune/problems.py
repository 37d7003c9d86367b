"""Real shapes to time the kernels on."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_kernels.activation import Activation
from paceline_kernels.attention.jobs import AttentionJobs, JobPlanner
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.attention.tiles import attention_planner
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import Routing
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Weight, quantize
from paceline_kernels.tiles import Kind

# Timed work cycles through at least this much data, so that L2 cannot hold it.
COLD_BYTES = 256 << 20
HEAD_SIZE = 128


class Product(NamedTuple):
    outputs: int
    depth: int
    activation: Activation | None = None
    residual: bool = False  # the others follow a norm

    def weight(self, kind: Kind, device: torch.device) -> Weight:
        values = normal(self.outputs, self.depth, device=device, std=0.02)
        if kind == "16-bit":
            return values
        return quantize(values, "fp8") if kind == "fp8" else quantize(values, "int4", 128)

    def neighbours(
        self, rows: int, device: torch.device
    ) -> tuple[None, Norm | None, Activation | None, Tensor | None]:
        """The arguments of `linear` that follow the weight."""
        if self.residual:
            return None, None, None, normal(rows, self.outputs, device=device)
        return None, Norm(normal(self.depth, device=device), 1e-5), self.activation, None


class ModelShape(NamedTuple):
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    experts: int = 0
    chosen: int = 0

    @property
    def products(self) -> dict[str, Product]:
        mlp = {
            "up": Product(2 * self.inner, self.hidden, "silu"),
            "down": Product(self.hidden, self.inner, residual=True),
        }
        return {
            "qkv": Product((self.heads + 2 * self.kv_heads) * HEAD_SIZE, self.hidden),
            "output": Product(self.hidden, self.heads * HEAD_SIZE, residual=True),
            **({"router": Product(self.experts, self.hidden)} if self.experts else mlp),
            "head": Product(self.vocab, self.hidden),
        }


MODELS = {
    "llama-8b": ModelShape(4096, 14336, 32, 8, 128256),
    "qwen3-0.6b": ModelShape(1024, 3072, 16, 8, 151936),
    "qwen3-30b-a3b": ModelShape(2048, 768, 32, 4, 151936, experts=128, chosen=8),
}


def normal(*shape: int, device: torch.device, std: float = 1.0) -> Tensor:
    """Random, not zero: a GPU multiplies zeros faster."""
    values = torch.empty(
        shape, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16, device=device
    )
    return values if values.is_meta else values.normal_(std=std)


class AttentionProblem:
    """Rows that advance by `counts` tokens to `contexts`, in shuffled blocks of several layers' caches."""

    def __init__(
        self, model: ModelShape, counts: list[int], contexts: list[int], block_size: int, device: torch.device
    ) -> None:
        self.model, self.device = model, device
        self.counts, self.contexts = np.array(counts), np.array(contexts)
        lengths = -(-self.contexts // block_size)
        owned = np.arange(-(-lengths.max() // 16) * 16) < lengths[:, None]
        table = np.zeros(owned.shape)
        table[owned] = np.random.default_rng(0).permutation(lengths.sum())
        positions = np.concatenate([np.arange(end - n, end) for n, end in zip(counts, contexts, strict=True)])
        self.tokens = PagedTokens(
            *map(self._upload, (np.arange(len(counts)).repeat(counts), positions, table))
        )
        self.cache_bytes = sum(contexts) * model.kv_heads * HEAD_SIZE * 4
        page = 2, model.kv_heads, block_size, HEAD_SIZE
        layers = min(max(COLD_BYTES // self.cache_bytes, 2), 32)
        self.caches = normal(layers, int(lengths.sum()), *page, device=device).unbind()
        self.qkv = normal(len(positions), model.products["qkv"].outputs, device=device)
        self.queries = self.qkv.view(len(positions), -1, HEAD_SIZE)[:, : model.heads]
        self.cos_sin = torch.ones(max(contexts), HEAD_SIZE, device=device)
        self.operations = 4 * int((positions + 1).sum()) * model.heads * HEAD_SIZE

    def planner(self, invariant: bool = False) -> JobPlanner:
        return attention_planner(self.model.heads, self.model.kv_heads, HEAD_SIZE, 2, 2, invariant)

    def jobs(self, planner: JobPlanner | None = None) -> list[AttentionJobs]:
        planner = (planner or self.planner()).for_step(self.counts, self.contexts)
        firsts, single = self.counts.cumsum() - self.counts, self.counts == 1
        narrow = planner.decode_jobs(firsts[single], self.counts[single], self.contexts[single])
        wide = planner.prefill_jobs(firsts[~single], self.counts[~single], self.contexts[~single])
        tables = (planner.decode_tile, narrow), (planner.prefill_tile, wide)
        return [AttentionJobs(tile, self._upload(table)) for tile, table in tables if len(table)]

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self.device)


class ExpertsProblem:
    """Tokens that pass several layers of experts, and choose among them evenly."""

    def __init__(self, model: ModelShape, tokens: int, device: torch.device) -> None:
        self.routing = Routing(model.chosen)
        self.x, self.residual = (normal(tokens, model.hidden, device=device) for _ in range(2))
        shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
        up, down = (normal(model.experts, *shape, device=device, std=0.02) for shape in shapes)
        self.weights = ExpertWeights(up, down)
        size = 3 * model.inner * model.hidden
        self.operations = 2 * size * tokens * model.chosen
        in_use = model.experts * (1 - (1 - model.chosen / model.experts) ** tokens)
        self.weight_bytes = int(2 * size * in_use)
        layers = range(-(-2 * COLD_BYTES // self.weight_bytes))
        self.logits = [normal(tokens, model.experts, device=device) for _ in layers]


def chat_lengths(count: int, median: int) -> list[int]:
    return np.random.default_rng(0).lognormal(np.log(median), 0.8, count).clip(8, 2048).astype(int).tolist()


# Tokens to advance by, and context lengths.
DECODE_STEPS = {
    "1x384": ([1], [384]),
    "1x8192": ([1], [8192]),
    "8x8192": ([1] * 8, [8192] * 8),
    "24 chats": ([1] * 24, chat_lengths(24, 400)),
    "32x1024": ([1] * 32, [1024] * 32),
    "256x640": ([1] * 256, [640] * 256),
    "400 chats": ([1] * 400, chat_lengths(400, 350)),
}
PREFILL_STEPS = {
    "16x512": ([512] * 16, [512] * 16),
    "1x8192": ([8192], [8192]),
    "32 chats": (chat_lengths(32, 150), chat_lengths(32, 150)),
}
