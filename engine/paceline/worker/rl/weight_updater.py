"""`WeightUpdater`: a worker's side of a weight update, and whether its weights are whole."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.weights.checkpoint import Checkpoint, meta_tensor
from paceline.weights.load_plan import Fill
from paceline.weights.loader import stored_tensors
from paceline.weights.model_config import ModelConfig
from paceline.weights.placement import LARGE_BYTES
from paceline.weights.update import WeightUpdate
from paceline.worker.rl.tensor_names import NameTranslator, TransformersLayout


class WeightUpdater:
    def __init__(
        self, config: EngineConfig, model_config: ModelConfig, checkpoint: Checkpoint, device: torch.device
    ) -> None:
        self._config, self._plan, self._format = config, checkpoint.plan, checkpoint.format
        self._layout = TransformersLayout(model_config, config.trust_remote_code)
        self.is_whole = True
        # Never loaded, or lost to sleep or to a broken update. Even if optional, they must come.
        self._lost = set(self._plan.random_names)
        self._update: WeightUpdate | None = None
        self._names: NameTranslator | None = None
        self._is_on_cpu = device.type == "cpu"
        self._thread: ThreadPoolExecutor | None = None

    def discard(self) -> list[Tensor]:
        """Give up the large tensors that any whole update replaces, and return them to be freed."""
        WeightUpdate(self._plan, self._format)  # raises for a model that takes no updates
        self.is_whole = False
        fills = (step for step in self._plan.steps if isinstance(step, Fill) and not step.optional)
        self._lost |= {step.name for step in fills if step.target.buffer.nbytes >= LARGE_BYTES}
        return [tensor for tensor in self._plan.replaceable_tensors() if tensor.nbytes >= LARGE_BYTES]

    def start(self) -> None:
        self._update = WeightUpdate(self._plan, self._format)
        self._names = NameTranslator(self._update, self._plan, self._layout)
        self._lost.intersection_update(self._update.names)
        # The CPU's kernels pack weights into a slab that a thread keeps for life. An update's packed weights
        # are only copied from, so it gets a thread of its own, and the slab goes when it ends.
        self._thread = ThreadPoolExecutor(1, "update") if self._is_on_cpu else None

    def load_tensor(self, name: str, tensor: Tensor, *, is_saved: bool = False) -> None:
        if self._thread:
            self._thread.submit(self._put, name, tensor, is_saved).result()
        else:
            self._put(name, tensor, is_saved)

    @torch.inference_mode()
    def _put(self, name: str, tensor: Tensor, is_saved: bool) -> None:
        assert self._update and self._names
        for loaded, piece in self._names.translate(name, tensor.detach(), is_saved=is_saved):
            self._update.put(loaded, piece)

    def load_checkpoint(self, path: str | None) -> None:
        """Check a checkpoint's names and shapes before any weight changes, and then load it."""
        assert self._update
        config = self._config
        if path is not None:
            config = replace(config, model=path, revision=None, load_format="auto")
        tensors = stored_tensors(config)
        dry_run = NameTranslator(self._update, self._plan, self._layout)
        places = {name: index for index, name in enumerate(self._update.names)}
        order: dict[str, int] = {}  # the model's own, which needs the least memory
        provided: set[str] = set()
        for name, tensor in tensors.items():
            pieces = list(dry_run.translate(name, meta_tensor(tensor), is_saved=True))
            for loaded, piece in pieces:
                self._update.check(loaded, piece)
            used = places.keys() & {self._update.loaded_name(loaded) for loaded, _ in pieces}
            provided |= used
            if used or not pieces:  # with no pieces, it may be one of a stack
                order[name] = min(map(places.__getitem__, used), default=len(places))
        self._check_complete(provided, config.model)
        for name in sorted(order, key=order.__getitem__):
            self.load_tensor(name, tensors[name](), is_saved=True)

    def finish(self) -> None:
        assert self._update
        self._check_complete(self._update.arrived, "the update")
        self._update, self.is_whole = None, True
        self._lost.clear()

    def end(self) -> None:
        """Drop the update, if it did not finish."""
        if self._thread:
            self._thread.shutdown()
        if self._update and self._update.has_written:
            self.is_whole = False
            self._lost |= self._update.arrived.intersection(self._update.names)
        self._update = self._names = self._thread = None  # which frees their temporaries

    def _check_complete(self, provided: set[str], subject: str) -> None:
        assert self._update and self._names
        absent = self._names.without_buffers(self._update.required_names() - provided)
        absent |= (self._lost | self._update.names_of_unfinished_layers()) - provided
        if absent:
            raise ConfigError(f"{subject} lacks {len(absent)} of the model's tensors, such as {min(absent)}")
