"""The methods of `LLM` and `AsyncLLM` for reinforcement learning: sleep, pausing and weight updates."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias

from paceline.config import ConfigError
from paceline.messages import PauseMode

if TYPE_CHECKING:
    from paceline.core.control import EngineControl

# A checkpoint's folder or URL, or pairs of name and tensor, or a mapping of them.
WeightSource: TypeAlias = str | os.PathLike[str] | Iterable[tuple[str, Any]] | Mapping[str, Any]
Action: TypeAlias = Callable[["EngineControl"], Any]


class LLMControl(ABC):
    @abstractmethod
    def _control(self, action: Action) -> Any:
        """Run `action` between two steps. Return its result, or that of the future that it returns."""

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Free the GPU's memory. Level 1 keeps the weights in host memory, and level 2 discards them."""
        self._control(lambda control: control.sleep(level, mode))

    def wake_up(self, tags: list[str] | None = None) -> bool:
        """Take back the memory of "weights", of "kv_cache" or of both. Return whether all is awake."""
        return self._control(lambda control: control.wake_up(tags))

    def is_sleeping(self) -> bool:
        """Return whether the engine is asleep or paused."""
        return self._control(lambda control: control.is_paused())

    def update_weights(self, source: WeightSource, weight_version: str | None = None) -> None:
        """Overwrite the weights from a checkpoint's folder, or from a model's `named_parameters()`.

        After `start_weight_update`, `source` is `{"update_info": ...}`, and a trainer broadcasts the tensors.
        """
        self._control(lambda control: _update(control, source, weight_version))

    def collective_rpc(self, method: str, *, kwargs: Mapping[str, Any] | None = None) -> None:
        """vLLM's way to reload a checkpoint: the only method is "reload_weights"."""
        self._control(lambda control: _reload(control, method, kwargs or {}))

    def init_weight_transfer_engine(self, request: Mapping[str, Any]) -> None:
        """Join the process group of the trainer that `request["init_info"]` describes."""
        self._control(lambda control: control.init_weight_transfer_engine(_init_info(request)))

    def start_weight_update(self) -> None:
        """Begin an update that comes in parts."""
        self._control(lambda control: control.start_weight_update())

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Check that the update is whole, and serve again."""
        self._control(lambda control: control.finish_weight_update(weight_version))

    def get_weight_version(self) -> str:
        """Return the name that the last update gave the weights."""
        return self._control(lambda control: control.get_weight_version())


class AsyncLLMControl(ABC):
    """The same as `LLMControl`, beside running requests."""

    @abstractmethod
    async def _control(self, action: Action) -> Any: ...

    async def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Stop generating. Open requests are aborted, waited for, or kept until `resume_generation`."""
        await self._control(lambda control: control.pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        """End a pause."""
        await self._control(lambda control: control.resume())

    async def is_paused(self) -> bool:
        """Return whether the engine is paused or asleep."""
        return await self._control(lambda control: control.is_paused())

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await self._control(lambda control: control.sleep(level, mode))

    async def wake_up(self, tags: list[str] | None = None) -> bool:
        return await self._control(lambda control: control.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return await self.is_paused()

    async def update_weights(self, source: WeightSource, weight_version: str | None = None) -> None:
        """Open requests end first, unless a pause has kept them. New ones wait."""
        await self._control(lambda control: _update(control, source, weight_version))

    async def collective_rpc(self, method: str, *, kwargs: Mapping[str, Any] | None = None) -> None:
        await self._control(lambda control: _reload(control, method, kwargs or {}))

    async def init_weight_transfer_engine(self, request: Mapping[str, Any]) -> None:
        await self._control(lambda control: control.init_weight_transfer_engine(_init_info(request)))

    async def start_weight_update(self) -> None:
        await self._control(lambda control: control.start_weight_update())

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await self._control(lambda control: control.finish_weight_update(weight_version))

    async def get_weight_version(self) -> str:
        return await self._control(lambda control: control.get_weight_version())


def _init_info(request: Mapping[str, Any]) -> dict[str, Any]:
    if not (isinstance(request, Mapping) and isinstance(request.get("init_info"), Mapping)):
        raise ConfigError('init_weight_transfer_engine takes {"init_info": {...}}')
    return dict(request["init_info"])


def _reload(control: "EngineControl", method: str, kwargs: Mapping[str, Any]) -> Future[None]:
    if method != "reload_weights" or kwargs.keys() - {"weights_path"}:
        raise ConfigError('collective_rpc runs only "reload_weights", whose one argument is weights_path')
    path = kwargs.get("weights_path")
    return control.update_from_checkpoint(None) if path is None else _update(control, path, None)


def _update(control: "EngineControl", source: WeightSource, weight_version: str | None) -> Future[None]:
    if isinstance(source, str | os.PathLike):
        # A worker on Ray has a working folder of its own.
        path = os.path.abspath(source) if os.path.exists(source) else os.fspath(source)  # noqa: PTH100, PTH110
        return control.update_from_checkpoint(path, weight_version)
    if isinstance(source, Mapping) and "update_info" in source:
        return control.receive_weights(source["update_info"])
    if not isinstance(source, Iterable):
        kind = type(source).__name__
        raise ConfigError(f"update_weights takes a folder or a model's named_parameters(), not a {kind}")
    return control.update_from_tensors(checked_pairs(source), weight_version)


def checked_pairs(pairs: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the names and whole tensors of a mapping, or of an iterable of pairs."""
    from torch import Tensor

    for pair in pairs.items() if isinstance(pairs, Mapping) else pairs:
        match pair:
            case (str(name), Tensor() as tensor):
                if tensor.is_meta:
                    raise ConfigError(f"{name} is on the meta device, so it has no values")
                # FSDP's tensors are sharded. Gathering one takes every rank of the trainer.
                yield name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            case _:
                items = pair if isinstance(pair, tuple | list) else [pair]
                kinds = ", ".join(type(item).__name__ for item in items[:3])
                raise ConfigError(f"update_weights takes pairs of name and tensor, not ({kinds})")
