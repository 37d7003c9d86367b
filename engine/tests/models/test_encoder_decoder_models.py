"""BART and T5 against transformers, on tiny random models. With a GPU, these run on it."""

import random

import pytest
import torch
import transformers
from tiny_checkpoints import case, rewritten
from tiny_engines import CRAMPED, TOLERANCE, start
from tiny_models import randomize, run

from paceline import LLM, BeamSearchParams, SamplingParams
from paceline.config import ConfigError
from paceline.frontend.encoder_decoder import encoder_input
from paceline.layers.attention.cross import CrossAttentionMetadata
from paceline.layers.attention.encoder_only import Prompts
from paceline.messages import Request, Sampling
from paceline.models import t5
from paceline_kernels.gpu import INTERPRETED

pytestmark = pytest.mark.slow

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
LENGTHS = [
    (1, 1),
    (37, 2),
    (9, 20),
    (70, 1),
    (37, 2),
    (16, 1),
    (33, 5),
]  # of the encoder's and decoder's prompts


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


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp(request.param))


def requests_of(lengths, max_tokens=30):
    def tokens(length):
        return random.Random(length).choices(range(512), k=length)

    return [
        Request(
            id, tokens(decoder), max_tokens, Sampling(logprobs=0), media=(encoder_input(tokens(encoder)),)
        )
        for id, (encoder, decoder) in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    ("model", "cramped"),
    [
        case(
            name,
            cramped,
            id=f"{name}-{cache}",
            on_gpu=(name, cramped) in (("Bart", False), ("T5-flan", True)),
        )
        for name in CONFIGS
        for cache, cramped in {"ample": False, "cramped": True}.items()
    ],
    indirect=["model"],
)
def test_matches_transformers(model, cramped):
    engine = model.start(**CRAMPED, num_gpu_blocks_override=10) if cramped else model.start()
    requests = requests_of(LENGTHS)
    assert model.worst_error(requests, run(engine, requests)) < TOLERANCE
    assert (engine.stats().preemptions > 0) == cramped
    assert engine.stats().used_blocks == 0


@pytest.mark.parametrize("model", ["T5"], indirect=True)
def test_a_decoder_s_prefix_is_reused_only_with_the_same_encoder_prompt(model):
    engine, requests = model.start(), requests_of([(5, 40), (6, 40), (6, 40)], max_tokens=2)
    replies = [run(engine, [request])[0] for request in requests]
    assert [reply["started"].cached_tokens for reply in replies] == [0, 0, 32]
    assert model.worst_error(requests, replies) < TOLERANCE


@pytest.mark.parametrize("model", ["Bart"], indirect=True)
def test_a_request_takes_only_the_blocks_of_its_own_prompt(model):
    engine = model.start()
    engine.add(*requests_of([(17, 1)]))
    engine.step()
    assert engine.stats().used_blocks == 2 + 1


@pytest.mark.parametrize(
    ("model", "owner", "name", "fault"),
    [
        ("T5", Prompts, "add_bias", lambda *_: None),
        (
            "T5",
            t5,
            "distance_buckets",
            lambda count, buckets, _: torch.arange(count).clamp(max=buckets - 1).int(),
        ),
        ("Bart", CrossAttentionMetadata, "begin_step", lambda *_: None),
    ],
    indirect=["model"],
)
def test_a_planted_fault_is_noticed(model, owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    requests = requests_of(LENGTHS[1:3])
    assert model.worst_error(requests, run(model.start(), requests)) > 20 * TOLERANCE


@pytest.mark.parametrize("model", ["Bart"], indirect=True)
def test_the_shared_embedding_may_be_stored_as_the_decoder_s(model, tmp_path):
    def rename(tensors):
        return {name.replace("shared", "decoder.embed_tokens"): each for name, each in tensors.items()}

    requests = requests_of(LENGTHS[:2], max_tokens=2)
    engine = model.start(str(rewritten(model.folder, tmp_path, rename)))
    assert model.worst_error(requests, run(engine, requests)) < TOLERANCE


@pytest.mark.parametrize("model", ["T5-flan"], indirect=True)
def test_other_settings_work_or_are_refused(model):
    requests = requests_of(LENGTHS[:4], max_tokens=8)
    engine = model.start(batch_invariant=True)
    together = run(engine, requests)
    assert model.worst_error(requests, together) < TOLERANCE
    engine = model.start(batch_invariant=True)
    assert [run(engine, [each])[0]["logprobs"] for each in requests] == [
        each["logprobs"] for each in together
    ]
    for settings in dict(kv_cache_dtype="fp8"), dict(quantization="int8"):
        assert TOLERANCE < model.worst_error(requests, run(model.start(**settings), requests)) < 0.5
    assert len(run(model.start(load_format="dummy"), requests)[0]["tokens"]) == 8
    for settings, cause in [
        (dict(dtype="float16"), "overflows"),
        (dict(runner="pooling"), "pool"),
        (dict(enable_lora=True), "LoRA|lora"),
        (dict(speculative_config=dict(method="ngram", num_speculative_tokens=2)), "encoder-decoder"),
        (dict(hf_overrides=dict(model_type="mt5")), "model_type t5, not mt5"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            model.start(**settings)


class Rerun:
    """Stands in for CUDA graphs: a replay runs the same fixed-shape work again."""

    replays = 0

    def capture(self, work):
        def replay():
            self.replays += 1
            return work()

        return replay


@pytest.mark.nightly
@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding holds NaN
@pytest.mark.parametrize("model", ["Bart", "T5-flan"], indirect=True)
def test_padded_steps_on_the_triton_kernels(model):
    engine, graphs = model.start(max_num_seqs=4, max_num_batched_tokens=32, queue_depth=2), Rerun()
    engine._executor.capture_graphs(graphs)
    requests = requests_of([(1, 1), (19, 3), (5, 1)], max_tokens=2)
    assert model.worst_error(requests, run(engine, requests)) < TOLERANCE
    assert graphs.replays == 2 * engine.stats().steps


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("model", ["Bart"], indirect=True)
def test_a_cut_output_ends_as_transformers_does_at_max_new_tokens(model, tmp_path):
    folder = rewritten(model.folder, tmp_path, dict)
    rules = dict(decoder_start_token_id=2, eos_token_id=2, forced_bos_token_id=0, forced_eos_token_id=2)
    generation = transformers.GenerationConfig(**rules, min_length=5, max_length=9)
    generation.save_pretrained(folder)
    small = dict(max_model_len=80, max_num_seqs=2, num_gpu_blocks_override=32)
    llm, prompt = LLM(str(folder), dtype="float32", skip_tokenizer_init=True, **small), [5, 6, 7]

    def generate(**params):
        return llm.generate(
            {"prompt_token_ids": prompt}, SamplingParams(temperature=0, **params), use_tqdm=False
        )[0]

    for limit in (2, 3, 12, None):
        (expected,) = model.model.generate(torch.tensor([prompt]), generation, max_new_tokens=limit)
        result = generate(max_tokens=limit)
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected.tolist()
        assert result.outputs[0].finish_reason == "length"
    assert len(generate(max_tokens=12, ignore_eos=True).outputs[0].token_ids) == 12
    (search,) = llm.beam_search([{"prompt_token_ids": prompt}], BeamSearchParams(beam_width=1, max_tokens=6))
    assert search.sequences[0].tokens == expected[:-1].tolist()
