"""`/v1/models`."""

from paceline.server.openai.schemas import Json
from paceline.server.service import Service


async def list_models(service: Service) -> Json:
    card = {
        "object": "model",
        "created": service.created,
        "owned_by": "paceline",
        "root": service.model,
        "parent": None,
        "max_model_len": service.input_processor.info.max_model_len,
    }
    cards = [{"id": name, **card} for name in service.names]
    for name, adapter in service.adapters.read().items():
        cards.append({"id": name, **card, "root": adapter.path, "parent": service.names[0]})
    return {"object": "list", "data": cards}
