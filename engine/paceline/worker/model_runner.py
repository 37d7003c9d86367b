"""Runs a decoder on one device: loads it, sizes its KV cache, and executes the scheduler's steps.

The runner is composed of a communicator (alone, or one of several workers), an optional drafter, and an
output stage (the sampler or the pooler). Any of them goes with any other.
"""

import gc
import logging
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np
import torch

from paceline.config import ConfigError, EngineConfig
from paceline.models.interfaces import HasRecurrentState, Model, SupportsAuxHiddenStates, is_capturable
from paceline.models.registry import find_family
from paceline.step import (
    KVCacheConfig,
    KVCacheGroup,
    PendingDrafts,
    PendingOutput,
    SchedulerOutput,
    TokenMasks,
)
from paceline.weights.model_config import ModelConfig, context_lengths
from paceline.weights.pooling import PoolingSettings
from paceline.weights.source import Source
from paceline.worker.base import Worker
from paceline.worker.cuda_graphs import GraphCapturer
from paceline.worker.defaults import choose_max_model_len
from paceline.worker.distributed.communicator import Communicator
from paceline.worker.distributed.pipeline import PipelineStage
from paceline.worker.forward import ModelForward
from paceline.worker.host_cache import HostCache
from paceline.worker.kv_cache import KVCache
from paceline.worker.lora import LoRAManager, lora_slots_for
from paceline.worker.memory import NO_ROOM, GpuMemory, cpu_cache_bytes, most_useful_blocks
from paceline.worker.multimodal.factory import make_encoder_runner
from paceline.worker.output_stage import OutputStage
from paceline.worker.pooling.pooler import Pooler
from paceline.worker.pooling.stage import PoolingStage, as_language_model
from paceline.worker.recurrent_state import StateLayout, apply_state_updates
from paceline.worker.rl.worker_control import WorkerControl
from paceline.worker.sampling.sampler import Sampler
from paceline.worker.slots import DeviceSlots
from paceline.worker.speculation.drafter import Drafter, Target, download_drafts
from paceline.worker.speculation.factory import SpeculationPlan, plan_speculation
from paceline.worker.speculation.settings import read_speculation
from paceline_kernels.launch import compile_in_background

log = logging.getLogger("paceline")


class ModelRunner(Worker):
    @torch.inference_mode()
    def __init__(
        self,
        config: EngineConfig,
        model_config: ModelConfig,
        communicator: Communicator | None = None,
        pooling: PoolingSettings | None = None,
    ) -> None:
        read_speculation(config)  # to refuse bad settings before any weights load
        if pooling:
            as_language_model(model_config)
        family, text_config = find_family(model_config, config), model_config.get_text_config()
        longest, usual = context_lengths(text_config)
        usual = (pooling and pooling.context) or usual
        super().__init__(config, model_config, choose_max_model_len(config, longest, usual))
        self._communicator = communicator = communicator or Communicator()
        limits, on_gpu = self.limits, self.device.type == "cuda"
        gpu_memory = GpuMemory(config, limits, communicator) if on_gpu else None
        self._log_progress("opened the device")

        lora_slots = lora_slots_for(config, family)
        source = replace(self._open_source(), adapters=lora_slots, shard=communicator.shard)
        source.checkpoint.shard = communicator.shard
        communicator.barrier()  # a collective would not wait as long as another worker's download can take
        if pooling:
            source.checkpoint.forget("lm_head.weight")
        model = family(model_config, source, limits.max_model_len)
        self._uses_graphs = on_gpu and not config.enforce_eager and is_capturable(model)
        if lora_slots:
            self.info = msgspec.structs.replace(self.info, adaptable=communicator.merge(lora_slots.shapes))

        plan = None if pooling else plan_speculation(model, source)
        assemble = partial(self._assemble, model, model_config, source, pooling, gpu_memory)
        self.kv_cache_config = assemble(plan)
        if plan and plan.is_default and not self._holds_the_context():
            log.info(
                "speculation is off: with the MTP head, the KV cache would not hold max_model_len, which is "
                "%d tokens. Lower that, or ask for the head with --speculative-config",
                limits.max_model_len,
            )
            self.limits, plan = limits, None
            self._drop_drafter(model)
            self.kv_cache_config = assemble(None)
        if plan:
            self.info = plan.announce(self.info)
        if self.kv_cache_config.num_blocks < len(self.kv_cache_config.groups):
            raise ConfigError(NO_ROOM)
        for cache in self._caches:
            cache.allocate(self.kv_cache_config.num_blocks, self.placement.empty)
        self._log_progress("allocated the KV cache")
        self.control = WorkerControl(
            source,
            model_config,
            [cache.pool for cache in self._caches],
            self._encoder_runner,
            communicator.rank,
        )
        if self._uses_graphs:
            self.capture_graphs(GraphCapturer())
            self._log_progress("captured the CUDA graphs")

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        self._forward.capture_graphs(capturer)
        self._output.capture_graphs(capturer)
        if self._drafter:
            self._drafter.capture_graphs(capturer)

    @torch.inference_mode()
    def forward(self, step: SchedulerOutput) -> PendingDrafts | None:
        if step.swaps:
            self.host_cache.swap(step.swaps)
        if step.state_updates:
            for cache in self._caches:
                apply_state_updates(cache.pool, step.state_updates)
        self._slots.apply(step)
        for new in step.new_requests:
            self._output.add_request(new)
        drafts = None
        if self._drafter:
            self._drafter.propose(step)
            drafts = download_drafts(step, self._slots)
        if self._pipeline:
            self._pipeline.receive(step)
        self._step = step
        self._prompt_states = self._forward.run(step, self._output.wanted_prompt_states(step))
        if self._pipeline:
            self._pipeline.send(step)
        return drafts

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> PendingOutput:
        held = np.array(masks.held_slots) if masks and masks.held_slots else None
        if held is not None:
            # With its last token not counted as computed, a sequence gains nothing, like a chunk of a prompt.
            self._slots.add_computed(held, np.full_like(held, -1))
        pending = self._output.run(self._step, self._prompt_states, masks)
        if self._drafter:
            self._drafter.observe(held)
        return pending

    def _assemble(
        self,
        model: Model,
        model_config: ModelConfig,
        source: Source,
        pooling: PoolingSettings | None,
        gpu_memory: GpuMemory | None,
        plan: SpeculationPlan | None,
    ) -> KVCacheConfig:
        """Build all that runs a step around the model. Return the KV cache that there is then room for."""
        self.limits = limits = plan.apply_to(self.limits) if plan else self.limits
        config, communicator, lora_slots = self._config, self._communicator, source.adapters
        text_config = model_config.get_text_config()
        state = None
        if isinstance(model, HasRecurrentState) and model.recurrent_layers:
            state = StateLayout(model.recurrent_layers, max_decode_len=1 + limits.max_drafts)
        layers = [*model.attentions, *(plan.mtp_head.attentions if plan and plan.mtp_head else ())]
        cache = KVCache(layers, limits.block_size, self.dtype, self.device, config.kv_cache_dtype, state)
        groups, group_ids = communicator.agree_on_groups(cache.groups)
        cache.renumber_groups(group_ids)
        self._slots = DeviceSlots(limits, groups, cache.block_table_ids.values(), self.device)
        self._hidden = source.empty(limits.max_num_logits, text_config.hidden_size).zero_()
        self._encoder_runner = make_encoder_runner(model, cache, self._slots, limits, self._hidden, config)
        if self._encoder_runner:
            self.info = self._encoder_runner.describe(self.info)
        self._pipeline = None
        if limits.pipeline_stages > 1:
            self._pipeline = PipelineStage(model, source, self._slots, limits, text_config.hidden_size)
        self._forward = ModelForward(
            self._pipeline or model,
            [cache],
            self._slots,
            limits,
            self._hidden,
            batch_invariant=config.batch_invariant,
            encoder_runner=self._encoder_runner,
            lora=LoRAManager(lora_slots, limits.max_num_seqs, self._hidden) if lora_slots else None,
            shares_prefixes=True,
            cpu_graphs=not (config.enforce_eager or self._pipeline),
        )
        self._output = self._make_output_stage(model, model_config, source, pooling, plan)
        self._drafter: Drafter | None = None
        if plan:
            target = Target(
                model=model,
                config=text_config,
                groups=groups,
                cache=cache,
                kv_cache_dtype=config.kv_cache_dtype,
                slots=self._slots,
                inputs=self._forward.inputs,
                limits=limits,
                hidden=self._hidden,
            )
            self._drafter = plan.make_drafter(target)
        self._caches = [cache, *(self._drafter.caches if self._drafter else ())]  # they share block numbers

        if gpu_memory:
            with compile_in_background():  # while the weights are still arriving
                for num_tokens in self._dummy_run_sizes():
                    self._dummy_run(num_tokens)
            self._log_progress("compiled the kernels")
        source.checkpoint.close()
        self._log_progress("loaded the weights")
        return self._size_kv_cache(groups, gpu_memory)

    def _holds_the_context(self) -> bool:
        """Return whether one request of `max_model_len` fits, or the blocks are not chosen by their size."""
        limits, cache = self.limits, self.kv_cache_config
        length = -(-limits.max_model_len // limits.block_size)
        needed = sum(2 * group.span if group.kind == "recurrent" else length for group in cache.groups)
        return cache.num_blocks >= needed or bool(self._config.num_gpu_blocks_override)

    def _drop_drafter(self, model: Model) -> None:
        """Free a draft head, and all that was sized for it."""
        assert isinstance(model, SupportsAuxHiddenStates)
        model.record_aux_hidden_states([], torch.empty(0))
        del self._drafter, self._caches, self._forward, self._output, self._encoder_runner
        if self._config.host_cache_bytes:
            del self.host_cache
        gc.collect()

    def _make_output_stage(
        self,
        model: Model,
        model_config: ModelConfig,
        source: Source,
        pooling: PoolingSettings | None,
        plan: SpeculationPlan | None,
    ) -> OutputStage:
        slots, inputs, limits = self._slots, self._forward.inputs, self.limits
        if pooling:
            source.skip("score.weight")
            pooler = Pooler(pooling, model_config, source, limits.max_num_seqs, classifier=("score",))
            self.info, self.supports_prefix_caching = pooler.describe(self.info), pooling.method == "LAST"
            return PoolingStage(model, pooler, slots, inputs, self._hidden)
        if not source.shard.is_last_stage:
            return OutputStage(slots, inputs)
        # Under tensor parallelism every rank gathers the same logits and draws the same noise.
        return Sampler(
            model,
            slots,
            inputs,
            self._hidden,
            limits,
            self.info.vocab_size,
            self._config.batch_invariant,
            synthetic_rates=plan.settings.synthetic_rates if plan else None,
            logprobs_mode=self._config.logprobs_mode,
        )

    def _dummy_run(self, num_tokens: int, with_output: bool = True) -> None:
        self._forward.dummy_run(num_tokens)
        if with_output:
            self._output.dummy_run(num_tokens)
        if self._drafter:
            self._drafter.dummy_run(num_tokens)

    def _size_kv_cache(self, groups: tuple[KVCacheGroup, ...], gpu_memory: GpuMemory | None) -> KVCacheConfig:
        config, limits, communicator = self._config, self.limits, self._communicator
        num_host_blocks = 0
        if config.host_cache_bytes:  # first, since it takes some of a GPU's memory too
            self.host_cache = HostCache(
                self._caches, config.host_cache_bytes // config.world_size, self.device
            )
            num_host_blocks = communicator.minimum(self.host_cache.num_blocks)
        if gpu_memory:
            logits_bytes = limits.max_num_logits * self.info.vocab_size * (self.dtype.itemsize + 4)
            # The sampler's graphs keep its logits in their own pool, so they are not counted twice.
            dummy_run = partial(self._dummy_run, with_output=not self._uses_graphs)
            room = gpu_memory.cache_bytes(dummy_run, self._encoder_runner, logits_bytes * self._uses_graphs)
        else:
            room = cpu_cache_bytes(config, communicator.workers_on_device)
        block_bytes = sum(cache.block_bytes for cache in self._caches)
        num_blocks = (config.kv_cache_memory_bytes or room) // block_bytes - 1  # less the scratch block
        if not gpu_memory:  # take no more of the host's memory than the requests could fill
            per_request = sum(most_useful_blocks(group, limits) for group in groups)
            num_blocks = min(num_blocks, limits.max_num_seqs * per_request)
        num_blocks = config.num_gpu_blocks_override or communicator.minimum(num_blocks)
        return KVCacheConfig(num_blocks, groups, num_host_blocks)
