"""`LoadPlan`: a record of where each stored tensor went while the model loaded, for weight updates to replay.

A model is plain Python that asks a `Source` for tensors, so no table says which of its matrices holds which
stored tensor. The plan notes every step instead: a fill copies a stored tensor into a view of some buffer,
and a derivation computes buffers from others, as quantisation does. The plan keeps no buffer alive. Those
that the model still holds are the weights, and the others were temporaries.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from paceline.weights.shards import Dim


@dataclass(eq=False)
class Buffer:
    """The memory behind a tensor that loading wrote."""

    reference: StorageWeakRef
    nbytes: int
    device: torch.device
    writers: list["Step"] = field(default_factory=list)
    readers: list["Derivation"] = field(default_factory=list)

    def storage(self) -> UntypedStorage | None:
        """Return the memory, or None if it was a temporary."""
        return UntypedStorage._new_with_weak_ptr(self.reference.cdata)


@dataclass(frozen=True)
class View:
    """A tensor's place in its buffer."""

    buffer: Buffer
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class Fill:
    """Copies this rank's part of a stored tensor into `target`."""

    name: str
    shape: Sequence[Dim]
    target: View
    optional: bool  # whether an update may leave the step out

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def outputs(self) -> list[View]:
        return [self.target]


@dataclass(eq=False)
class Derivation:
    """Calls a function of loaded tensors. If it has `names`, it takes a `Checkpoint` of those alone."""

    function: Callable[..., Any]
    arguments: Sequence[Any]  # with a `View` for each loaded tensor
    names: list[str]
    inputs: set[Buffer]
    results: list[View]  # the tensors of the function's result, in order
    optional: bool

    @property
    def outputs(self) -> list[View]:
        """The results that are not views of an input."""
        return [view for view in self.results if view.buffer not in self.inputs]


Step = Fill | Derivation


class LoadPlan:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        # Each name of a tied tensor, such as an embedding that is also the LM head, gives all its names.
        self.ties: dict[str, frozenset[str]] = {}
        self.random_names: set[str] = set()  # the tensors that --load-format dummy made up
        # Tensors that a checkpoint may hold though the model does not use them.
        self.skipped_names: set[str] = set()
        self.skipped_patterns: list[str] = []
        self.obstacle: str | None = None  # why the model takes no update, such as an untracked weight
        self._buffers: dict[StorageWeakRef, Buffer] = {}

    def forbid_updates(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def add_untracked(self, name: str) -> None:
        self.forbid_updates(f"its code computes from {name} outside Source.derive")

    def tie(self, first: str, second: str) -> None:
        names = frozenset({first, second}.union(self.ties.get(first, ()), self.ties.get(second, ())))
        self.ties |= dict.fromkeys(names, names)

    def add_fill(self, name: str, shape: Sequence[Dim], target: Tensor, optional: bool) -> None:
        self._add(Fill(name, tuple(shape), self._view(target), optional))

    def add_derivation(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        result: Any,
        optional: bool,
        names: Sequence[str] = (),
    ) -> None:
        inputs: set[Buffer] = set()

        def describe(tensor: Tensor) -> View | Tensor:
            if StorageWeakRef(tensor.untyped_storage()) not in self._buffers:
                return tensor  # a constant, such as a permutation
            inputs.add((view := self._view(tensor)).buffer)
            return view

        described = map_leaves(describe, arguments, Tensor)
        results = list(map(self._view, leaves(result, Tensor)))
        step = Derivation(function, described, list(names), inputs, results, optional)
        for buffer in inputs:
            buffer.readers.append(step)
        self._add(step)

    def replaceable_tensors(self) -> Iterator[Tensor]:
        """Yield the contiguous pieces of the weights that every whole update overwrites."""
        for buffer in self._buffers.values():
            if (storage := buffer.storage()) is None:
                continue
            required = [step for step in buffer.writers if not step.optional]
            views = {view for step in required for view in step.outputs if view.buffer is buffer}
            tensors = [view.on(storage) for view in views]
            if sum(tensor.nbytes for tensor in tensors) == buffer.nbytes:
                yield torch.empty(0, dtype=torch.uint8, device=buffer.device).set_(storage)
            else:
                yield from filter(Tensor.is_contiguous, tensors)

    def _add(self, step: Step) -> None:
        self.steps.append(step)
        for buffer in {view.buffer for view in step.outputs}:
            buffer.writers.append(step)

    def _view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        reference = StorageWeakRef(storage)
        buffer = self._buffers.setdefault(reference, Buffer(reference, storage.nbytes(), tensor.device))
        return View(buffer, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def map_leaves(change: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    """Apply `change` to every instance of `kind` in nested lists, tuples and dataclasses."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, list | tuple):
        items = [map_leaves(change, item, kind) for item in tree]
        return getattr(tree, "_make", type(tree))(items)  # a named tuple is built by `_make`
    if is_dataclass(tree) and not isinstance(tree, type):
        values = {each.name: map_leaves(change, getattr(tree, each.name), kind) for each in fields(tree)}
        return replace(tree, **values)
    return tree


def leaves(tree: Any, kind: type) -> list[Any]:
    """Return the instances of `kind` that `map_leaves` would visit."""
    if isinstance(tree, kind):
        return [tree]
    if is_dataclass(tree):
        tree = [getattr(tree, each.name) for each in fields(tree)]
    return [leaf for item in tree for leaf in leaves(item, kind)] if isinstance(tree, list | tuple) else []
