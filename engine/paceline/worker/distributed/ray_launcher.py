"""Starts the workers on a Ray cluster. Ray only places and watches them: no step passes through it."""

import logging
import os
import socket
from collections.abc import Sequence
from typing import Any

import ray
import torch.distributed as dist
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.config import ConfigError, EngineConfig

PLACEMENT_SECONDS = 60
# Where the weights are, and the keys to them. Without these a worker would ask the public Hub, or AWS.
PASSED_ON = (
    *("HF_ENDPOINT", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "RUNAI_STREAMER_S3_ENDPOINT", "AWS_DEFAULT_REGION"),
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_EC2_METADATA_DISABLED"),
)


class RayWorker:
    def host(self) -> str:
        return ray.util.get_node_ip_address()

    def serve(self, spec: bytes, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        from paceline.worker.distributed.worker_process import run_worker

        run_worker(spec)


class RayLauncher:
    def __init__(self, config: EngineConfig) -> None:
        try:
            ray.init("auto", ignore_reinit_error=True, logging_level=logging.WARNING)
        except ConnectionError as error:
            raise ConfigError(f"no Ray cluster was found; run `ray start` first: {error}") from None
        resources, size = ray.cluster_resources(), config.world_size
        on_gpu = config.device == "cuda" or (config.device == "auto" and "GPU" in resources)
        kind = "GPU" if on_gpu else "CPU"
        if resources.get(kind, 0) < size:
            raise ConfigError(
                f"this layout needs {size} {kind}s, but the cluster has {resources.get(kind, 0):g}"
            )
        # GPUs are best linked within a node. CPUs gain only from another node's memory.
        self._group = placement_group([{kind: 1}] * size, "PACK" if on_gpu else "SPREAD")
        if not self._group.wait(PLACEMENT_SECONDS):
            remove_placement_group(self._group)
            raise ConfigError(f"the Ray cluster did not have {size} {kind}s free in {PLACEMENT_SECONDS} s")
        actor: Any = ray.remote(num_cpus=int(not on_gpu), num_gpus=int(on_gpu))(RayWorker)
        workers = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index)).remote()
            for index in range(size)
        ]
        hosts = ray.get([worker.host.remote() for worker in workers])
        order = sorted(range(size), key=hosts.__getitem__)  # so that a stage's ranks share a node
        self._workers, self.hosts = [workers[at] for at in order], [hosts[at] for at in order]
        self._runs: list[Any] = []

        # Given no socket, the store would listen on every address.
        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.endpoint, self.store = f"tcp://{host}:*", f"{host}:{port}"

    def start(self, specs: Sequence[bytes]) -> None:
        environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        self._runs = [
            worker.serve.remote(spec, environment) for worker, spec in zip(self._workers, specs, strict=True)
        ]

    def wait_for_exit(self, timeout: float) -> str | None:
        for run in ray.wait(self._runs, timeout=timeout)[0]:
            rank = self._runs.index(run)
            try:
                ray.get(run)
            except ray.exceptions.RayError as error:
                return f"worker {rank} on {self.hosts[rank]} failed: {error}"
        return None

    def stop(self) -> None:
        if ray.is_initialized():  # at exit, it may have ended its own workers already
            remove_placement_group(self._group)
