"""The routes for reinforcement learning (RL): pausing, sleep and weight updates, with vLLM's bodies."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from paceline.frontend.params import RequestError
from paceline.messages import PauseMode
from paceline.server.openai.schemas import Json, read_as
from paceline.server.processes.replica_client import ReplicaClient
from paceline.server.service import Service

WeightVersion = Annotated[str, Meta(max_length=1024)]
CheckpointPath = Annotated[str, Meta(min_length=1, max_length=4096)]


class Nothing(Struct):
    pass


class Pause(Struct):
    mode: PauseMode = "abort"
    clear_cache: bool = True


class AbortRequests(Struct):
    request_ids: list[str] | None = None


class Sleep(Struct):
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    mode: PauseMode = "abort"


class WakeUp(Struct):
    tags: list[str] | None = None


class WorldSize(Struct):
    include_dp: bool = True


class Join(Struct):
    init_info: Json


class UpdateWeights(Struct):
    update_info: Json


class FromCheckpoint(Struct, forbid_unknown_fields=True):
    weights_path: CheckpointPath
    weight_version: WeightVersion | None = None


class Reload(Struct, forbid_unknown_fields=True):
    weights_path: CheckpointPath | None = None  # by default, the checkpoint that the engine started with
    weight_version: WeightVersion | None = None


class Finish(Struct):
    weight_version: WeightVersion | None = None


class CollectiveRpc(Struct):
    method: Literal["reload_weights"]
    args: Annotated[list[Any], Meta(max_length=0)] = []
    kwargs: Reload | None = None


class Version(Struct):
    new_version: WeightVersion


async def pause(service: Service, arguments: Pause) -> Json:
    await service.client.control("pause", arguments.mode, arguments.clear_cache)
    return {"status": "paused"}


async def resume(service: Service, _: Nothing) -> Json:
    await service.client.control("resume")
    return {"status": "resumed"}


async def is_paused(service: Service, _: Nothing) -> Json:
    return {"is_paused": await service.client.control("is_paused")}


async def abort_requests(service: Service, arguments: AbortRequests) -> Json:
    if arguments.request_ids:
        raise RequestError("request_ids is not supported: close a request's connection.", "request_ids")
    return {"status": "aborted", "aborted": await service.client.control("abort_all")}


async def sleep(service: Service, arguments: Sleep) -> Json:
    await service.client.control("sleep", arguments.level, arguments.mode)
    return {"status": "sleeping", "level": arguments.level}


async def wake_up(service: Service, arguments: WakeUp) -> Json:
    is_awake = await service.client.control("wake_up", arguments.tags)
    return {"status": "awake" if is_awake else "sleeping", "tags": arguments.tags}


async def is_sleeping(service: Service, _: Nothing) -> Json:
    return {"is_sleeping": await service.client.control("is_paused")}  # a pause is sleep at level 0


async def get_world_size(service: Service, arguments: WorldSize) -> Json:
    client, workers_each = service.client, service.input_processor.assets.engine.world_size
    num_replicas = client.num_alive if isinstance(client, ReplicaClient) and arguments.include_dp else 1
    return {"world_size": workers_each * num_replicas}


async def join_trainer(service: Service, arguments: Join) -> Json:
    client, init_info = service.client, arguments.init_info
    if isinstance(client, ReplicaClient) and isinstance(init_info.get("rank_offset"), int):
        await client.join_trainer(init_info, service.input_processor.assets.engine.world_size)
    else:
        await client.control("init_weight_transfer_engine", init_info)
    return {"message": "Weight transfer initialized"}


async def leave_trainer(service: Service, _: Nothing) -> Json:
    await service.client.control("shutdown_weight_transfer_engine")
    return {"message": "Weight transfer shut down"}


async def start_weight_update(service: Service, _: Nothing) -> Json:
    await service.client.control("start_weight_update")
    return {"message": "Weight update started"}


async def update_weights(service: Service, arguments: UpdateWeights) -> Json:
    """Load a whole checkpoint, or take one part of an update that a trainer broadcasts."""
    if "weights_path" in arguments.update_info:
        await _load(service, read_as(FromCheckpoint, arguments.update_info, "update_info"))
    else:
        await service.client.control("receive_weights", arguments.update_info)
    return {"message": "Weights updated"}


async def finish_weight_update(service: Service, arguments: Finish) -> Json:
    await service.client.control("finish_weight_update", arguments.weight_version)
    return {"message": "Weight update finished"}


async def collective_rpc(service: Service, arguments: CollectiveRpc) -> Json:
    await _load(service, arguments.kwargs or Reload())
    return {"results": [None] * service.input_processor.assets.engine.world_size}


async def weight_info(service: Service, _: Nothing) -> Json:
    return {"weight_version": await service.client.control("get_weight_version")}


async def update_weight_version(service: Service, arguments: Version) -> Json:
    await service.client.control("update_weight_version", arguments.new_version)
    return {"success": True, "new_version": arguments.new_version}


async def _load(service: Service, checkpoint: FromCheckpoint | Reload) -> None:
    await service.client.control("update_from_checkpoint", checkpoint.weights_path, checkpoint.weight_version)
