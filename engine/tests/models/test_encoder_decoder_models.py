"""BART and T5 against transformers, on tiny random models. With a GPU, these run on it."""

import pytest
import torch
import transformers
from tiny_checkpoints import case, rewritten
from tiny_encoder_decoders import CONFIGS, Model, requests_of
from tiny_engines import CRAMPED, TOLERANCE
from tiny_models import run

from paceline import LLM, BeamSearchParams, SamplingParams
from paceline.config import ConfigError
from paceline.layers.attention.cross import CrossAttentionMetadata
from paceline.layers.attention.encoder_only import Prompts
from paceline.models import t5

pytestmark = pytest.mark.slow

LENGTHS = [
    (1, 1),
    (37, 2),
    (9, 20),
    (70, 1),
    (37, 2),
    (16, 1),
    (33, 5),
]  # of the encoder's and decoder's prompts


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp(request.param))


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
