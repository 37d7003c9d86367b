"""From a prompt's hidden states to its embedding or its scores."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.copies import download, upload
from paceline.messages import EngineInfo, Pooling
from paceline.step import ModelRunnerOutput, NewRequest, PendingOutput, SchedulerOutput
from paceline.weights.model_config import ModelConfig
from paceline.weights.pooling import PoolingSettings
from paceline.weights.safetensors_file import map_safetensors
from paceline.weights.source import Source

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(-1),
    "normalize": lambda x: F.normalize(x, dim=-1),
}


class Pooler:
    """Pools a prompt's hidden states, then applies any dense layers or classifier. It works in float32."""

    def __init__(
        self,
        settings: PoolingSettings,
        config: ModelConfig,
        source: Source,
        max_num_seqs: int,
        classifier: tuple[str, ...],
    ) -> None:
        """`classifier` names a decoder's one layer, or an encoder's two with the activation between them."""
        self.method, self._settings = settings.method, settings
        self._requests = [Pooling()] * max_num_seqs  # by slot
        source = replace(source, dtype=torch.float32)
        self._sums = source.empty(max_num_seqs, config.hidden_size)  # by slot, over the chunks so far
        self._layers: list[tuple[Tensor, Tensor | None, str]] = []
        self._labels: tuple[str, ...] = ()
        self.size: int = config.hidden_size
        if settings.task == "classify":
            self._labels = tuple(label for _, label in sorted(config.id2label.items()))
            *inner, last = classifier
            if inner:
                self._load(source / inner[0], config.hidden_size, has_bias=True, activation=inner[1])
            self._load(source / last, config.num_labels, has_bias=bool(inner), activation="identity")
        for path, activation in settings.dense:
            self._load_dense(path, activation)
            source.checkpoint.plan.forbid_updates(f"its module {path.parent.name} has weights of its own")
        self.size = min(self.size, settings.truncate_dim or self.size)

    def describe(self, info: EngineInfo) -> EngineInfo:
        return msgspec.structs.replace(
            info, task=self._settings.task, vector_size=self.size, labels=self._labels
        )

    def add_request(self, new: NewRequest) -> None:
        self._requests[new.slot] = new.request.pooling or Pooling()

    def run(self, step: SchedulerOutput, states: Tensor, counts: np.ndarray) -> PendingOutput:
        """`states` holds the last `counts[i]` hidden states of each sequence i of the step."""
        requests = [self._requests[slot] for slot in step.slots.tolist()]
        x = self._pool(step, states, counts, np.array([request.skipped_tokens for request in requests]))
        for weight, bias, activation in self._layers:
            x = ACTIVATIONS[activation](F.linear(x, weight, bias))
        wait_for_vectors = download(x)

        def wait() -> ModelRunnerOutput:
            pooled, finished = torch.from_numpy(wait_for_vectors()), step.samples.nonzero()[0].tolist()
            vectors = {index: self._finish(pooled[index], requests[index]) for index in finished}
            tokens = np.zeros(len(finished), np.int32)
            return ModelRunnerOutput(step.samples.astype(np.int32), tokens, vectors=vectors)

        return wait

    def _pool(self, step: SchedulerOutput, states: Tensor, counts: np.ndarray, skipped: np.ndarray) -> Tensor:
        stops = counts.cumsum()
        if self.method == "LAST":
            return states[upload(stops - 1, states)].float()
        if self.method == "CLS":
            return states[upload(np.minimum(stops - counts + skipped, stops - 1), states)].float()
        states = states.float()
        if skipped.any():
            positions = np.arange(stops[-1]) + (step.seq_lens - stops).repeat(counts)
            states = states.where(upload(positions >= skipped.repeat(counts), states)[:, None], 0)
        num_pooled = np.maximum(step.seq_lens - skipped, 1)
        slots, lengths, seq_lens, divisors = upload(
            np.stack([step.slots, counts, step.seq_lens, num_pooled]), states
        )
        sums = torch.segment_reduce(states, "sum", lengths=lengths, unsafe=True)
        sums += self._sums[slots].where((seq_lens > lengths)[:, None], 0)
        self._sums[slots] = sums
        return sums / divisors[:, None]

    def _finish(self, vector: Tensor, request: Pooling) -> bytes:
        vector = vector[: request.dimensions]
        if self._settings.activated if request.activation is None else request.activation:
            vector = ACTIVATIONS[self._settings.activation](vector)
        # As in sentence-transformers, a model's own `truncate_dim` cuts the vector after it is normalised.
        return vector[: self.size].numpy().tobytes()

    def _load(self, source: Source, outputs: int, has_bias: bool, activation: str) -> None:
        bias = source.tensor("bias", outputs) if has_bias else None
        self._layers.append((source.tensor("weight", outputs, self.size), bias, activation))
        self.size = outputs

    def _load_dense(self, path: Path, activation: str) -> None:
        tensors = {name: tensor().to(self._sums, copy=True) for name, tensor in map_safetensors(path).items()}
        weight, bias = tensors.pop("linear.weight", None), tensors.pop("linear.bias", None)
        if tensors or weight is None or weight.shape[1:] != (self.size,):
            raise ConfigError(f"{path} must hold only a linear layer of {self.size} inputs")
        self._layers.append((weight, bias, activation))
        self.size = len(weight)
