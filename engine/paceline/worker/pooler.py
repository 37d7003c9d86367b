"""The tail of a model that pools: from hidden states to one vector for each prompt."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import download, upload
from paceline.messages import Pooling
from paceline.step import Admission, ModelRunnerOutput, PendingResult, SchedulerOutput
from paceline.weights.checkpoint import map_safetensors
from paceline.weights.model_config import ModelConfig
from paceline.weights.pooling import PoolingSettings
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
    """It works in float32, whatever the model's type."""

    def __init__(
        self,
        settings: PoolingSettings,
        config: ModelConfig,
        source: Source,
        rows: int,
        classifier: tuple[str, ...],
    ) -> None:
        """`classifier` names an encoder's two layers and the activation between them, or a decoder's one."""
        self._settings, self._asks = settings, [Pooling()] * rows
        source, hidden = replace(source, dtype=torch.float32), config.hidden_size
        self._sums = source.empty(rows, hidden)  # by row, of the chunks so far
        self._layers: list[tuple[Tensor, Tensor | None, str]] = []
        self.size: int = hidden
        if settings.task == "classify":
            *inner, last = classifier
            if inner:
                self._load(source / inner[0], hidden, True, inner[1])
            self._load(source / last, config.num_labels, bool(inner), "identity")
        for path, activation in settings.dense:
            self._load_dense(path, activation)

    def admit(self, admission: Admission) -> None:
        self._asks[admission.row] = admission.request.pooling or Pooling()

    def run(self, plan: SchedulerOutput, states: Tensor, counts: np.ndarray) -> PendingResult:
        """Each of the plan's rows has `counts` of the states."""
        x = self._pool(plan, states, counts)
        for weight, bias, activation in self._layers:
            x = ACTIVATIONS[activation](F.linear(x, weight, bias))
        asks = {index: self._asks[plan.rows[index]] for index in plan.yields.nonzero()[0].tolist()}
        host_vectors = download(x)

        def wait() -> ModelRunnerOutput:
            pooled = torch.from_numpy(host_vectors())
            vectors = {index: self._finish(pooled[index], ask) for index, ask in asks.items()}
            return ModelRunnerOutput(plan.yields, np.zeros(len(asks), np.int32), vectors=vectors)

        return wait

    def _pool(self, plan: SchedulerOutput, states: Tensor, counts: np.ndarray) -> Tensor:
        if self._settings.method != "MEAN":
            chosen = counts.cumsum() - (counts if self._settings.method == "CLS" else 1)
            return states[upload(chosen, states)].float()
        rows, lengths, ends = upload(np.stack([plan.rows, counts, plan.ends]), states)
        sums = torch.segment_reduce(states.float(), "sum", lengths=lengths, unsafe=True)
        sums += self._sums[rows].where((ends > lengths)[:, None], 0)
        self._sums[rows] = sums
        return sums / ends[:, None]

    def _finish(self, vector: Tensor, ask: Pooling) -> bytes:
        vector = vector[: ask.dimensions]
        if self._settings.activated if ask.activation is None else ask.activation:
            vector = ACTIVATIONS[self._settings.activation](vector)
        return vector.numpy().tobytes()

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
