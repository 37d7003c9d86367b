"""`/tokenize` and `/detokenize`."""

from paceline.frontend.params import MAX_TEXT, RequestError, check_size
from paceline.server.conversation import prompt_token_ids
from paceline.server.openai.schemas import DetokenizeRequest, Json, TokenizeRequest
from paceline.server.service import Service


def tokenize(service: Service, body: TokenizeRequest, request_id: str) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    tokenizer = service.input_processor.tokenizer
    if body.prompt is None:
        tokens = prompt_token_ids(service, body, body.messages or [])
    else:
        check_size("prompt", len(body.prompt), MAX_TEXT, "characters")
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    return {
        "count": len(tokens),
        "max_model_len": service.input_processor.info.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None,
    }


def detokenize(service: Service, body: DetokenizeRequest, request_id: str) -> Json:
    service.input_processor.check_ids("tokens", body.tokens)
    return {"prompt": service.input_processor.tokenizer.decode(body.tokens)}
