"""Translates the names and layouts of an update's tensors into those of the checkpoint that was loaded.

A tensor has up to three names: the published checkpoint's, the one in transformers' module, which
`named_parameters` gives, and the one that `save_pretrained` writes. Most differ only by a prefix. But
transformers also stacks experts, and splits or transposes some matrices, so it is asked for the rest.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.checkpoint import OPTIONAL_TENSORS
from paceline.weights.load_plan import LoadPlan
from paceline.weights.model_config import ModelConfig
from paceline.weights.update import WeightUpdate

# What torch.compile, DDP, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIXES = re.compile(r"^((model|language_model|text_model|transformer|backbone|bert|roberta)\.)+")
# Where checkpoints of one family differ within a name. Dummy weights take the first of each pair.
_SYNONYMS = {".vision_model.": ".", ".block_sparse_moe.": ".mlp."}


class TransformersLayout:
    """How transformers' model of this config names its tensors, and how it would save them."""

    def __init__(self, config: ModelConfig, trust_remote_code: bool) -> None:
        self._config, self._trust_remote_code = config, trust_remote_code

    @cached_property
    def _model(self) -> Any:
        import transformers

        model_class = getattr(transformers, (self._config.architectures or [""])[0], None)
        with torch.device("meta"):
            if model_class:
                return model_class._from_config(self._config)
            try:
                auto_class = transformers.AutoModelForCausalLM
                return auto_class.from_config(self._config, trust_remote_code=self._trust_remote_code)
            except ValueError:  # a plugin's architecture
                return None

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self._model.state_dict().items()} if self._model else {}

    @cached_property
    def saved_views(self) -> dict[str, dict[str, Tensor]]:
        """For each of the module's tensors, the views of it that a checkpoint stores, by stored name."""
        from paceline.models.transformers_backend.loading import checkpoint_views

        return checkpoint_views(self._model) if self._model else {}

    @cached_property
    def owners(self) -> dict[str, str]:
        """The reverse: by stored name, the module's tensor."""
        return {saved: name for name, views in self.saved_views.items() for saved in views}

    def is_unsaved_buffer(self, name: str) -> bool:
        """Return whether the module computes this tensor from its config, as it does RoPE's tables."""
        return name not in self.shapes and name in self.buffer_names()

    def buffer_names(self) -> list[str]:
        """Return both names of each tensor that is no parameter, such as a router's correction bias."""
        buffers = [name for name, _ in self._model.named_buffers()] if self._model else []
        return [each for name in buffers for each in (name, *self.saved_views.get(name, ()))]


class NameTranslator:
    """It serves one update, since it keeps the pieces of a tensor that it must stack."""

    def __init__(self, update: WeightUpdate, plan: LoadPlan, layout: TransformersLayout) -> None:
        self._update, self._plan, self._layout = update, plan, layout
        self._known = {*update.names, *plan.ties}
        self._known |= {name for step in plan.steps for name in step.names}
        counts = Counter(map(_common_name, self._known))
        self._by_common_name = {key: name for name in self._known if counts[key := _common_name(name)] == 1}
        self._skipped = set(map(_common_name, plan.skipped_names))
        self._stacks: dict[str, tuple[Tensor, set[str]]] = {}  # each with the pieces that it lacks

    def translate(self, name: str, tensor: Tensor, *, is_saved: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield the loaded checkpoint's tensors that this one completes. `is_saved` if it is from a file."""
        name, layout = _WRAPPERS.sub("", name), self._layout
        loaded = self.find(name)
        # A stack of experts may have one name in both places, and be transposed in one of them.
        if loaded and (is_saved or tensor.ndim < 3) and self._update.fits(loaded, tensor):
            yield loaded, tensor
        elif layout.shapes.get(name) == tensor.shape and (pieces := self._split(name, tensor)):
            yield from pieces
        elif loaded:
            yield loaded, self._oriented(loaded, tensor)
        elif name in layout.owners and self.find(layout.owners[name]):
            yield from self._stack(name, tensor)
        elif not self._is_skipped(name):
            raise ConfigError(f"the model has no tensor {name}")

    def find(self, name: str) -> str | None:
        """Return the loaded checkpoint's name that is this one, or another spelling of it."""
        return name if name in self._known else self._by_common_name.get(_common_name(name))

    def without_buffers(self, names: set[str]) -> set[str]:
        return names - set(map(self.find, self._layout.buffer_names())) if names else names

    def _is_skipped(self, name: str) -> bool:
        """Return whether the tensor is for another worker, or for a part that the engine does not run."""
        spellings = [name, *self._layout.saved_views.get(name, ()), self._layout.owners.get(name, name)]
        if not self._skipped.isdisjoint(map(_common_name, spellings)):
            return True
        spellings += [prefix + _common_name(name) for prefix in ("", "model.")]
        patterns = self._plan.skipped_patterns
        if any(re.search(pattern, spelling) for spelling in spellings for pattern in patterns):
            return True
        return name.endswith(OPTIONAL_TENSORS) or self._layout.is_unsaved_buffer(name)

    def _split(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Return a module's tensor as the stored ones that this worker knows, if it was saved that way."""
        whole, pieces = tensor.contiguous(), []
        for saved, view in self._layout.saved_views[name].items():
            piece = _view_like(whole, view)
            if (loaded := self.find(saved)) and self._update.fits(loaded, piece):
                pieces.append((loaded, piece))
        return pieces

    def _stack(self, saved: str, piece: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Gather stored tensors for a model that loaded them as transformers' module holds them."""
        name = self._layout.owners[saved]
        views = self._layout.saved_views[name]
        if piece.shape != views[saved].shape:
            expected = list(views[saved].shape)
            raise ConfigError(f"{saved} has shape {list(piece.shape)}, but the model's is {expected}")
        if name not in self._stacks:
            self._stacks[name] = piece.new_empty(self._layout.shapes[name]), set(views)
        whole, absent = self._stacks[name]
        _view_like(whole, views[saved]).copy_(piece)
        absent.discard(saved)
        loaded = self.find(name) or name
        return [] if absent else [(loaded, self._oriented(loaded, self._stacks.pop(name)[0]))]

    def _oriented(self, loaded: str, tensor: Tensor) -> Tensor:
        """Qwen3-VL's stacks of experts are stored either way round, and only their shape tells which."""
        fits = self._update.fits
        return (
            tensor.mT if tensor.ndim == 3 and not fits(loaded, tensor) and fits(loaded, tensor.mT) else tensor
        )


def _common_name(name: str) -> str:
    """Return what all the spellings of a tensor's name share."""
    name = _PREFIXES.sub("", name)
    for spelling, usual in _SYNONYMS.items():
        name = name.replace(spelling, usual)
    return name


def _view_like(whole: Tensor, view: Tensor) -> Tensor:
    return whole.as_strided(view.shape, view.stride(), whole.storage_offset() + view.storage_offset())
