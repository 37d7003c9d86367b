"""`WeightSender`: a trainer's end of weight updates to a server, over torch.distributed."""

import socket
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import httpx
import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import ConfigError
from paceline.control_api import checked_pairs
from paceline.weights.transfer import InitInfo, TransferGroup, own_address

PART_BYTES = 1 << 30  # of the tensors that one request announces, and that are held at once


class WeightSender:
    """Forms a process group with the workers of the server at `url`, which needs `--server-dev-mode`.

    From a GPU it uses NCCL, so the server must be on other GPUs. From a CPU it uses gloo.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        device: str | torch.device | None = None,
        timeout_s: float = 300,
    ) -> None:
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        # Starting an update waits for the open requests, however long they take.
        timeout = httpx.Timeout(timeout_s, read=None)
        self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=False)
        self._requests = ThreadPoolExecutor(1)  # each waits for this thread's part of a collective
        num_workers = self._call("GET", "/get_world_size")["world_size"]
        address = own_address(self._http.base_url.host, self._http.base_url.port or 80)
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)  # the store would take every address
        info = InitInfo(
            master_address=address,
            master_port=listener.getsockname()[1],
            rank_offset=1,
            world_size=1 + num_workers,
            backend="nccl" if device.type == "cuda" else "gloo",
            timeout_s=timeout_s,
        )
        self._store = dist.TCPStore(
            address,
            info.master_port,
            is_master=True,
            timeout=timedelta(seconds=timeout_s),
            master_listen_fd=listener.detach(),
        )
        body = {"init_info": msgspec.to_builtins(info)}
        joined = self._requests.submit(self._call, "POST", "/init_weight_transfer_engine", body)
        try:
            self._group = TransferGroup(self._store, info, 0, device)
        finally:
            joined.result()

    def send(
        self,
        named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
        weight_version: str | int | None = None,
    ) -> None:
        """Replace the server's weights with these, such as a model's `named_parameters()`."""
        for index, part in enumerate(_in_parts(checked_pairs(named_tensors))):
            if index == 0:  # not sooner, so that a bad argument leaves the server serving
                self._call("POST", "/start_weight_update")
            info = {
                "names": [name for name, _ in part],
                "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in part],
                "shapes": [list(tensor.shape) for _, tensor in part],
            }
            received = self._requests.submit(self._call, "POST", "/update_weights", {"update_info": info})
            try:
                for _, tensor in part:
                    self._group.send(tensor)
            finally:
                received.result()  # the server's error says more than the collective's
        version = None if weight_version is None else str(weight_version)
        self._call("POST", "/finish_weight_update", {"weight_version": version})

    def close(self) -> None:
        """Leave the process group."""
        try:
            self._call("POST", "/shutdown_weight_transfer_engine")
        finally:
            self._group.close()
            self._requests.shutdown()
            self._http.close()

    def __enter__(self) -> "WeightSender":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        response = self._http.request(method, path, json=body)
        if response.status_code == httpx.codes.NOT_FOUND:
            raise RuntimeError(f"{response.url} does not exist: the server needs --server-dev-mode")
        if response.is_error:
            raise RuntimeError(f"{path} answered {response.status_code}: {response.text}")
        return response.json()


def _in_parts(pairs: Iterable[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    part: list[tuple[str, Tensor]] = []
    nbytes = 0
    for name, tensor in pairs:
        if nbytes >= PART_BYTES:
            yield part
            part, nbytes = [], 0
        part.append((name, tensor))
        nbytes += tensor.nbytes
    if not part:
        raise ConfigError("there are no tensors to send; named_parameters() can be iterated only once")
    yield part
