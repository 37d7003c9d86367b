"""`/v1/models`."""

from paceline.server.openai.schemas import Json
from paceline.server.service import Service


async def list_models(service: Service) -> Json:
    return {"object": "list", "data": _cards(service)}


def retrieve_model(service: Service, name: str) -> Json:
    for card in _cards(service):
        if card["id"] == name:
            return card
    raise service.unknown_model(name)


def _cards(service: Service) -> list[Json]:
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
    return cards
