"""`WeightUpdate`, which overwrites a model's weights in place by replaying its `LoadPlan`.

Tensors may arrive in any order. One that the model holds as it is stored goes straight to its place. One that
was quantised, fused or packed waits in a temporary until the rest of its layer has come, so an update in the
checkpoint's order needs about one layer of spare memory.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from paceline.config import ConfigError
from paceline.weights.checkpoint import Checkpoint, QuantizedReader, check_unquantized, has_shape
from paceline.weights.load_plan import Buffer, Derivation, Fill, LoadPlan, Step, View, leaves, map_leaves
from paceline.weights.shards import full_size, shard_tensor

NUM_COMPARED_ROWS = 256  # of tied matrices


class WeightUpdate:
    def __init__(self, plan: LoadPlan, format: QuantizedReader | None) -> None:
        self._plan, self._format = plan, format
        self.arrived: set[str] = set()
        self.has_written = False  # whether any weight has changed
        buffers = {view.buffer for step in plan.steps for view in step.outputs}
        self._weights = {each: storage for each in buffers if (storage := each.storage()) is not None}
        self._temporaries: dict[Buffer, UntypedStorage] = {}
        self._format_inputs: dict[Derivation, dict[str, Tensor]] = defaultdict(dict)
        self._first_of_tied: dict[frozenset[str], tuple[str, Tensor]] = {}  # its name, and some of its rows
        self._steps = self._steps_that_reach_weights()
        self._steps_by_name: dict[str, list[Step]] = defaultdict(list)
        for step in self._steps:
            for name in step.names:
                self._steps_by_name[name].append(step)
        # What has yet to run: each temporary's readers, and the steps that each derivation waits for.
        self._readers = {each: set(each.readers) & self._steps.keys() for each in buffers}
        self._awaited = {
            step: {writer for buffer in step.inputs for writer in buffer.writers}
            for step in self._steps
            if isinstance(step, Derivation)
        }
        self._begun: set[Derivation] = set()  # those with some of their inputs

    @property
    def names(self) -> list[str]:
        """The stored tensors that the model uses, in the order that it loaded them."""
        return list(self._steps_by_name)

    def required_names(self) -> set[str]:
        return {name for step in self._steps if not step.optional for name in step.names}

    def fits(self, name: str, tensor: Tensor) -> bool:
        fills = (step for step in self._steps_by_name.get(name, ()) if isinstance(step, Fill))
        return all(has_shape(tensor, step.shape) for step in fills)

    def check(self, name: str, tensor: Tensor) -> None:
        """Raise unless `put` would take the tensor, whose values are not read."""
        for step in self._steps_by_name.get(self.loaded_name(name), ()):
            if isinstance(step, Fill):
                if not has_shape(tensor, step.shape):
                    expected = list(map(full_size, step.shape))
                    raise ConfigError(f"{name} has shape {list(tensor.shape)}, but the model's is {expected}")
                check_unquantized(name, tensor.dtype, step.target.dtype)

    def loaded_name(self, name: str) -> str:
        """Return the name under which the model loaded a tensor that may be tied to others."""
        names = name, *self._plan.ties.get(name, ())
        return next(filter(self._steps_by_name.__contains__, names), name)

    @torch.inference_mode()
    def put(self, name: str, tensor: Tensor) -> None:
        """Take one whole tensor, in the checkpoint's layout. The caller may reuse its memory afterwards."""
        self.check(name, tensor)
        if name in self._plan.ties and self._is_repeat_of_tied(name, tensor):
            return
        name = self.loaded_name(name)
        if name in self.arrived:
            raise ConfigError(f"the update has {name} twice")
        self.arrived.add(name)
        for step in self._steps_by_name.get(name, ()):
            if isinstance(step, Fill):
                self._write(step.target, shard_tensor(tensor, step.shape))
                self._finish(step)
            else:
                inputs = self._format_inputs[step]
                inputs[name] = tensor.to(step.results[0].buffer.device, copy=True)
                self._begun.add(step)
                if len(inputs) == len(step.names):
                    self._derive(step)

    def names_of_unfinished_layers(self) -> set[str]:
        """Return what is absent from the layers that are computed from several tensors, and have some."""
        return set(self._sources(self._begun)) - self.arrived

    def _steps_that_reach_weights(self) -> dict[Step, None]:
        """Return the plan's steps in order, less those whose results were dropped, as a draft head may be."""
        needed: dict[Step, None] = {}
        for step in reversed(self._plan.steps):
            buffers = [view.buffer for view in step.outputs]
            if any(each in self._weights or not needed.keys().isdisjoint(each.readers) for each in buffers):
                needed[step] = None
            elif buffers and not step.optional:
                self._plan.add_untracked(next(iter(self._sources([step])), "a tensor"))
                break
        if self._plan.obstacle:
            raise ConfigError(f"this model's weights cannot be updated: {self._plan.obstacle}")
        return dict.fromkeys(reversed(needed))

    def _sources(self, steps: Iterable[Step]) -> Iterable[str]:
        """Yield the names of the stored tensors that these steps depend on."""
        for step in steps:
            yield from step.names
            if isinstance(step, Derivation):
                yield from self._sources({writer for buffer in step.inputs for writer in buffer.writers})

    def _is_repeat_of_tied(self, name: str, tensor: Tensor) -> bool:
        """Return whether the tensor has come under another name. The model has room for only one."""
        rows = tensor[:: max(len(tensor) // NUM_COMPARED_ROWS, 1)].to("cpu", torch.float32, copy=True)
        first, first_rows = self._first_of_tied.setdefault(self._plan.ties[name], (name, rows))
        if first != name and not torch.equal(rows, first_rows):
            raise ConfigError(f"{name} and {first} differ, but the model that was loaded ties them")
        return first != name

    def _tensor(self, view: View) -> Tensor:
        buffer = view.buffer
        if buffer in self._weights:
            return view.on(self._weights[buffer])
        if buffer not in self._temporaries:
            memory = torch.zeros(buffer.nbytes, dtype=torch.uint8, device=buffer.device)
            self._temporaries[buffer] = memory.untyped_storage()
        return view.on(self._temporaries[buffer])

    def _write(self, view: View, values: Tensor) -> None:
        if view.buffer in self._weights or self._readers[view.buffer]:
            self.has_written |= view.buffer in self._weights
            self._tensor(view).copy_(values.reshape(view.shape))

    def _derive(self, step: Derivation) -> None:
        self._begun.discard(step)
        if step.names:
            tensors = {name: partial(_same, each) for name, each in self._format_inputs.pop(step).items()}
            arguments = [Checkpoint("the update", tensors, self._format)]
        else:
            arguments = map_leaves(self._tensor, step.arguments, View)
        results = leaves(step.function(*arguments), Tensor)
        if [(each.shape, each.dtype) for each in results] != [(at.shape, at.dtype) for at in step.results]:
            name = next(iter(self._sources([step])))
            raise ConfigError(f"{name} is not quantised as it is in the checkpoint that was loaded")
        for view, result in zip(step.results, results, strict=True):
            if view.buffer not in step.inputs:
                self._write(view, result)
        del arguments, results  # or they would last through the derivations that follow
        for buffer in step.inputs:
            self._readers[buffer].discard(step)
            if not self._readers[buffer]:
                self._temporaries.pop(buffer, None)
        self._finish(step)

    def _finish(self, step: Step) -> None:
        """Run the derivations that waited only for this step."""
        for reader in {reader for view in step.outputs for reader in self._readers[view.buffer]}:
            if step in self._awaited[reader]:
                self._awaited[reader].remove(step)
                self._begun.add(reader)
                if not self._awaited[reader]:
                    self._derive(reader)


def _same(tensor: Tensor) -> Tensor:
    return tensor
