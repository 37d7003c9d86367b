"""Runs an encoder-only model such as BERT. It has no KV cache, so each prompt runs whole in one step."""

from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.attention.encoder_only import Prompts, any_shape_attention
from paceline.models.bert import ENCODERS, Bert, first_position
from paceline.step import KVCacheConfig, PendingOutput, SchedulerOutput, TokenMasks
from paceline.weights.model_config import ModelConfig
from paceline.weights.pooling import PoolingSettings
from paceline.worker.base import Worker
from paceline.worker.defaults import choose_max_model_len
from paceline.worker.pooling.pooler import Pooler
from paceline.worker.rl.worker_control import WorkerControl
from paceline_kernels.launch import compile_in_background


class EncoderOnlyRunner(Worker):
    kv_cache_config = KVCacheConfig(num_blocks=0, groups=())

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, model_config: ModelConfig, settings: PoolingSettings) -> None:
        longest = model_config.max_position_embeddings - first_position(model_config)
        super().__init__(config, model_config, choose_max_model_len(config, longest, settings.context))
        limits = self.limits
        if limits.max_num_batched_tokens < limits.max_model_len:
            if config.max_num_batched_tokens:
                raise ConfigError(
                    "an encoder takes each prompt whole, so max_num_batched_tokens "
                    f"({limits.max_num_batched_tokens}) "
                    f"must be at least max_model_len ({limits.max_model_len})"
                )
            self.limits = replace(limits, max_num_batched_tokens=limits.max_model_len)
        source = self._open_source()
        self._model = Bert(model_config, source)
        classifier = ENCODERS[model_config.model_type].classifier
        self._pooler = Pooler(settings, model_config, source, limits.max_num_seqs, classifier)
        self.info = msgspec.structs.replace(
            self._pooler.describe(self.info), token_types=self._model.token_types
        )
        if self.device.type == "cuda":
            with compile_in_background():
                for num_tokens in self._dummy_run_sizes():
                    zeros = np.zeros(num_tokens, np.int64)
                    self._encode(zeros, zeros, lengths=zeros + 1)
        source.checkpoint.close()
        self.control = WorkerControl(source, model_config)
        self._log_progress("loaded the weights")

    @torch.inference_mode()
    def forward(self, step: SchedulerOutput) -> None:
        ids, token_types = np.zeros((2, step.query_lens.sum()), np.int64)
        start = 0
        for new in step.new_requests:  # every sequence of the step is one
            self._pooler.add_request(new)
            own = slice(start, start + len(new.tokens))
            ids[own], token_types[own], start = new.tokens, new.request.token_types or 0, own.stop
        self._step, self._states = step, self._encode(ids, token_types, step.query_lens)

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> PendingOutput:
        return self._pooler.run(self._step, self._states, self._step.query_lens)

    def _encode(self, ids: np.ndarray, token_types: np.ndarray, lengths: np.ndarray) -> Tensor:
        with any_shape_attention():
            return self._model.forward(Prompts(ids, token_types, lengths, self._model.words))
