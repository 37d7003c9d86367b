"""`/tokenize` and `/detokenize`."""

from paceline.frontend.chat.messages import images_in
from paceline.frontend.params import MAX_TEXT, RequestError, check_size
from paceline.server.openai.conversation import render_prompt
from paceline.server.openai.schemas import DetokenizeRequest, Json, TokenizeRequest
from paceline.server.service import Service


def tokenize(service: Service, body: TokenizeRequest, request_id: str) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    is_chat = body.messages is not None
    text = render_prompt(service, body, body.messages or []) if is_chat else body.prompt or ""
    if images := images_in(body.messages or []):
        text, _ = service.input_processor.with_images(text, images)
    check_size("messages" if is_chat else "prompt", len(text), MAX_TEXT, "characters")
    # A chat template writes its own special tokens.
    add_special_tokens = not is_chat if body.add_special_tokens is None else body.add_special_tokens
    tokenizer = service.input_processor.tokenizer
    tokens = tokenizer.encode(text, add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": service.input_processor.info.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None,
    }


def detokenize(service: Service, body: DetokenizeRequest, request_id: str) -> Json:
    service.input_processor.check_ids("tokens", body.tokens)
    return {"prompt": service.input_processor.tokenizer.decode(body.tokens)}
