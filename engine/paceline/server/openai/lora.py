"""`/v1/load_lora_adapter` and `/v1/unload_lora_adapter`."""

import asyncio

from paceline.config import ConfigError
from paceline.frontend.lora import read_requested_adapter
from paceline.frontend.params import RequestError
from paceline.lora_modules import AdapterName, AdapterPath, check_capacity
from paceline.server.lora_registry import ServedAdapter
from paceline.server.openai.schemas import Body
from paceline.server.service import Service


class LoadRequest(Body, kw_only=True):
    lora_name: AdapterName
    lora_path: AdapterPath
    load_inplace: bool = False


class UnloadRequest(Body, kw_only=True):
    lora_name: AdapterName


async def load(service: Service, body: LoadRequest, request_id: str) -> str:
    name = body.lora_name
    if name in service.names:
        raise RequestError(f"{name!r} is a name of the base model.", "lora_name")
    async with service.adapters.update() as served:
        if name in served and not body.load_inplace:
            raise RequestError(
                f"The adapter {name!r} is loaded; set load_inplace to replace it.", "lora_name"
            )
        try:
            check_capacity(service.input_processor.assets.engine, served, name)
        except ConfigError as error:
            raise RequestError(f"Unload an adapter first, since {error}.", "lora_name") from None
        adapter = await asyncio.to_thread(read_requested_adapter, service.input_processor, body.lora_path)
        # A replaced adapter stays in the engine until the next load, for requests that are on their way.
        await service.client.call("load_adapter", adapter, *(each.key for each in served.values()))
        served[name] = ServedAdapter(adapter.key, body.lora_path)
    return f"Success: LoRA adapter '{name}' added successfully."


async def unload(service: Service, body: UnloadRequest, request_id: str) -> str:
    async with service.adapters.update() as served:
        if not served.pop(body.lora_name, None):
            raise RequestError(f"The adapter {body.lora_name!r} is not loaded.", "lora_name", 404)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
