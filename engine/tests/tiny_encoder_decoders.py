"""Tiny random BART and T5 models that transformers saved, and requests for them."""

import random

import torch
import transformers
from tiny_engines import start
from tiny_models import randomize

from paceline.frontend.encoder_decoder import encoder_input
from paceline.messages import Request, Sampling

T5 = dict(vocab_size=512, d_model=64, d_kv=32, d_ff=96, num_heads=3, num_layers=2, num_decoder_layers=3)
T5 |= dict(relative_attention_num_buckets=8, relative_attention_max_distance=20, decoder_start_token_id=0)
BART = dict(vocab_size=512, d_model=64, max_position_embeddings=128, scale_embedding=True)
BART |= dict(encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=80)
BART |= dict(decoder_layers=2, decoder_attention_heads=2, decoder_ffn_dim=96)
CONFIGS = {
    "Bart": BART,
    "Bart-untied": BART | dict(tie_word_embeddings=False, scale_embedding=False),
    "T5": T5,
    "T5-flan": T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False),
}


class Model:
    def __init__(self, name, folder):
        torch.manual_seed(0)
        family = name.partition("-")[0]
        config = getattr(transformers, f"{family}Config")(**CONFIGS[name])
        model = getattr(transformers, f"{family}ForConditionalGeneration")(config)
        if (
            name == "T5-flan"
        ):  # transformers ties the head whatever the config says, unless it is stored apart
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        self.model = randomize(model).eval().requires_grad_(False)
        if family == "Bart":
            model.final_logits_bias.normal_()
        model.save_pretrained(folder)
        self.folder = str(folder)

    def start(self, folder=None, **settings):
        return start(folder or self.folder, max_model_len=80, **settings)

    def worst_error(self, requests, replies):
        errors = []
        for request, reply in zip(requests, replies, strict=True):
            ids = (
                torch.tensor([request.encoder_prompt]),
                torch.tensor([request.prompt + reply["tokens"][:-1]]),
            )
            logits = self.model(input_ids=ids[0], decoder_input_ids=ids[1], use_cache=False).logits
            expected = logits[0, len(request.prompt) - 1 :].log_softmax(-1)
            actual = torch.tensor([entry.logprob for entry in reply["logprobs"]])
            errors += [
                expected[range(len(actual)), reply["tokens"]] - actual,
                expected.max(1).values - actual,
            ]
        return torch.cat(errors).abs().max()


def requests_of(lengths, max_tokens=30):
    def tokens(length):
        return random.Random(length).choices(range(512), k=length)

    return [
        Request(
            id, tokens(decoder), max_tokens, Sampling(logprobs=0), media=(encoder_input(tokens(encoder)),)
        )
        for id, (encoder, decoder) in enumerate(lengths)
    ]
