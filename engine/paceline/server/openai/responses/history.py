"""Stored responses: what `previous_response_id`, item references and `/v1/responses/{id}` read."""

import msgspec

from paceline.frontend.params import RequestError, check_size
from paceline.server.openai.schemas import Json, ResponsesRequest
from paceline.server.service import Service

_WHY_MISSING = "It was never stored, has expired, or belongs to another API key."


class _StoredResponse(msgspec.Struct):
    # Every item before the output, those of earlier responses included, so it outlives their eviction.
    input: list[Json]
    response: Json


def input_items(service: Service, body: ResponsesRequest) -> list[Json]:
    """Return the conversation's items: those of the previous response, and then the request's own."""
    items: list[Json] = []
    if body.previous_response_id:
        previous = _load(service, body.previous_response_id, "previous_response_id", status=400)
        items += previous.input + previous.response["output"]
    if isinstance(body.input, str):
        return [*items, {"role": "user", "content": body.input}]
    referenced_bytes = 0
    for item in body.input:
        if _is_reference(item):
            item_id = str(item.get("id"))
            if (stored := service.store.get(_item_key(item_id))) is None:
                raise RequestError(
                    f"input refers to {item_id[:200]!r}, which is not found. {_WHY_MISSING}", "input"
                )
            referenced_bytes += len(stored)
            check_size("input", referenced_bytes, service.config.max_body_bytes, "bytes of referenced items")
            item = msgspec.json.decode(stored)
        items.append(item)
    return items


def _is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (
        "id" in item and not item.get("type") and "role" not in item
    )


def save(service: Service, items: list[Json], response: Json) -> bool:
    """Store a finished response, and return whether it fits in the store."""
    stored = msgspec.json.encode(_StoredResponse(items, response))
    if len(stored) > service.store.max_bytes:
        return False
    for item in response["output"]:
        service.store.put(_item_key(item["id"]), msgspec.json.encode(item))
    service.store.put(_response_key(response["id"]), stored)
    return True


def retrieve(service: Service, response_id: str) -> Json:
    return _load(service, response_id, "response_id", status=404).response


def delete(service: Service, response_id: str) -> Json:
    for item in retrieve(service, response_id)["output"]:
        service.store.delete(_item_key(item["id"]))
    service.store.delete(_response_key(response_id))
    return {"id": response_id, "object": "response", "deleted": True}


def _load(service: Service, response_id: str, field: str, status: int) -> _StoredResponse:
    if (stored := service.store.get(_response_key(response_id))) is None:
        raise RequestError(f"{field} {response_id[:200]!r} is not found. {_WHY_MISSING}", field, status)
    return msgspec.json.decode(stored, type=_StoredResponse)


def _response_key(response_id: str) -> str:
    return f"response {response_id}"


def _item_key(item_id: str) -> str:
    return f"item {item_id}"
