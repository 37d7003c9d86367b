"""One decoder on one device: load it, size its cache, and run the scheduler's plans."""

from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.attention.cross import CrossAttention, CrossSpec
from paceline.models import Family, Model
from paceline.models.registry import find_family
from paceline.step import CacheLayout, PendingResult, SchedulerOutput
from paceline.weights.model_config import ModelConfig, contexts_of
from paceline.weights.source import Source
from paceline.worker.base import Worker
from paceline.worker.cuda_graphs import MOST_GRAPH_TOKENS, GraphRecorder
from paceline.worker.forward import Body
from paceline.worker.host_cache import HostCache
from paceline.worker.kv_cache import KvCache
from paceline.worker.lora import adapter_slots
from paceline.worker.multimodal.encoder_cache import ENCODER_CACHE_BYTES, EncoderCache
from paceline.worker.multimodal.encoder_runner import AudioFeed, Feed, ImageFeed
from paceline.worker.sampling.sampler import BareTail, Tail
from paceline.worker.slots import DeviceRows
from paceline_kernels.launch import compile_in_background

CPU_CACHE_BYTES = 4 << 30
DRIVER_GRAPH_BYTES = 256 << 20
EXTRAS_BYTES = 2 << 30  # always left free, for steps that edit logits or report log-probabilities


class Runner(Worker):
    @torch.inference_mode()
    def __init__(
        self, config: EngineConfig, model_config: ModelConfig, usual_context: int | None = None
    ) -> None:
        family, text = find_family(model_config, config), model_config.get_text_config()
        longest, usual = contexts_of(text)
        super().__init__(config, model_config, longest, usual_context or usual)
        device, dtype, limits, on_gpu = self.device, self.dtype, self.limits, self.device.type == "cuda"
        free_at_start = self._free_memory() if on_gpu else 0
        self._note("opened the device")

        adapters = adapter_slots(config, family)
        source = replace(self._open_source(), adapters=adapters)
        model = self._build_model(family, model_config, source)
        if adapters:
            self.info = msgspec.structs.replace(self.info, adaptable=adapters.shapes)
        self._uses_graphs = on_gpu and not config.enforce_eager and getattr(model, "capturable", True)
        cache = KvCache(model.attentions, limits.block_size, dtype, device, config.kv_cache_dtype)
        cache.allocate(0)
        self._caches = [cache]  # a tail may add its own, which share the block numbers
        last = model.attentions[-1].spec  # cross-attention comes last
        layout = (
            CacheLayout(0, cache.windows[:-1], last.tokens)
            if isinstance(last, CrossSpec)
            else CacheLayout(0, self._agree_on_windows(cache.windows))
        )
        hidden = torch.zeros(limits.rows, text.hidden_size, dtype=dtype, device=device)
        self._rows = DeviceRows(limits, layout.groups, layout.cross_tokens, device)
        self._feed = self._make_feed(model, hidden)
        planner = cache.planner(config.batch_invariant)
        self._body = Body(model, self._rows, planner, limits, self.depth, hidden, self._feed, adapters)
        self._tail = self._make_tail(model, source, hidden)
        if on_gpu:
            self._compile()  # while the weights are still arriving
            self._note("compiled the kernels")
        source.checkpoint.close()
        self._note("loaded the weights")

        if config.host_cache_bytes:  # first, since it takes some of a GPU's memory too
            self.host_cache = HostCache(self._caches, config.host_cache_bytes // config.world_size, device)
            layout = replace(layout, host_blocks=self._agree(self.host_cache.blocks))
        room = self._gpu_room(free_at_start) if on_gpu else CPU_CACHE_BYTES
        useful = (limits.rows - limits.spare_rows) * layout.blocks_a_row(limits.context, limits.block_size)
        fitting = (config.kv_cache_memory_bytes or room) // sum(each.block_bytes for each in self._caches) - 1
        blocks = config.num_gpu_blocks_override or self._agree(fitting if on_gpu else min(fitting, useful))
        if blocks < layout.blocks_a_row(1, limits.block_size):
            raise ConfigError(
                "no memory is left for the KV cache; raise gpu_memory_utilization or kv_cache_memory_bytes"
            )
        for each in self._caches:
            each.allocate(blocks)
        self.layout = replace(layout, blocks=blocks)
        self._note("allocated the cache")
        if self._uses_graphs:
            self.record_graphs(GraphRecorder())

    def record_graphs(self, recorder: GraphRecorder) -> None:
        self._body.record_graphs(recorder)
        self._tail.record_graphs(recorder)
        self._note("recorded the graphs")

    @torch.inference_mode()
    def forward(self, plan: SchedulerOutput) -> None:
        self._prepare(plan)
        self._step = plan, self._body.run(plan)

    @torch.inference_mode()
    def sample(self) -> PendingResult:
        return self._tail.run(*self._step)

    def _prepare(self, plan: SchedulerOutput) -> None:
        if plan.moves:
            self.host_cache.move(plan.moves)
        self._rows.apply(plan)
        for admission in plan.admissions:
            self._tail.admit(admission)

    def _build_model(self, family: Family, config: ModelConfig, source: Source) -> Model:
        return family(config, source, self.limits.context)

    def _agree(self, blocks: int) -> int:
        """The number of blocks that every worker has room for."""
        return blocks

    def _agree_on_windows(self, own: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return own

    def _free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def _make_tail(self, model: Model, source: Source, hidden: Tensor) -> BareTail:
        return Tail(model, self._rows, self._body.inputs, hidden)

    def _make_feed(self, model: Model, hidden: Tensor) -> Feed | None:
        encoder = getattr(model, "media_encoder", None)
        if not encoder:
            return None
        self.info = msgspec.structs.replace(
            self.info, media=encoder.kind, max_media_length=encoder.largest.length
        )
        cache = EncoderCache(encoder, hidden, self._config.batch_invariant)
        if encoder.kind == "image":
            return ImageFeed(cache, encoder.merge, self.limits, hidden)
        return AudioFeed(
            cache, [each for each in model.attentions if isinstance(each, CrossAttention)], self._rows
        )

    def _compile(self) -> None:
        with compile_in_background():
            for tokens in self._rehearsed_sizes():
                self._body.rehearse(tokens)
                self._tail.rehearse(tokens)

    def _gpu_room(self, free_at_start: int) -> int:
        """Bytes for the cache: our share of the GPU, less the weights and what the largest step needs."""
        torch.cuda.empty_cache()
        settled = torch.cuda.memory_reserved()
        self._body.rehearse(self.limits.step_tokens)
        self._tail.rehearse(self.limits.step_tokens)
        working = torch.cuda.memory_reserved() - settled
        graphs = 0.0
        if self._uses_graphs:  # they work in memory of their own
            logits = self.limits.rows * self.info.vocab_size * self.dtype.itemsize
            graphs = (
                working * min(MOST_GRAPH_TOKENS / self.limits.step_tokens, 1) + logits + DRIVER_GRAPH_BYTES
            )
        if self._feed:
            self._feed.rehearse()
        free, total = self._free_memory(), torch.cuda.mem_get_info()[1]
        share = total * self._config.gpu_memory_utilization - (free_at_start - free)
        return int(min(share, free - EXTRAS_BYTES) - graphs - (ENCODER_CACHE_BYTES if self._feed else 0))
