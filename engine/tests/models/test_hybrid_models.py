"""The hybrid families against transformers, on tiny random models. With a GPU, these run on it."""

import itertools
import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tiny_adapters import EVERY, write_adapter
from tiny_checkpoints import case
from tiny_eagle import HIDDEN, VOCAB, write_head
from tiny_engines import TOLERANCE, prompts, start, worst_error
from tiny_hybrids import FULL, HYBRIDS, LINEAR, randomize, swap_restored_states, two_turns, write_hybrid
from tiny_models import greedy, run
from transformers import AutoModelForCausalLM

from paceline.config import ConfigError
from paceline.core.kv_cache.recurrent_state import SnapshotPlan
from paceline.messages import LogitsProcessors, Media, Request, Sampling

NGRAM = dict(method="ngram", num_speculative_tokens=3, adaptive=False)
GLOO = dict(distributed_backend="gloo", enforce_eager=True)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return cache(lambda family="qwen3.5": write_hybrid(tmp_path_factory.mktemp(family), family))


def nightly(*families):
    return [pytest.param(family, marks=pytest.mark.nightly) for family in families]


def blocks_for(engine, states, tokens):
    """The blocks of so many recurrent states, and of so many tokens of attention."""
    return states * engine._scheduler.kv_cache.recurrent.group.span + tokens // 16


def preempt_every_ninth_step(engine):
    """Without attention a running request needs no further blocks, so a small pool never preempts it."""
    scheduler, step, count = engine._scheduler, engine.step, itertools.count(1)

    def preempt_and_step():
        if next(count) % 9 == 0 and len(scheduler.slots.sequences) > 1:
            scheduler._preempt(scheduler._last_running())
        return step()

    engine.step = preempt_and_step


@pytest.mark.slow
@pytest.mark.parametrize("family", [case(family, on_gpu=family != "nemotron-h") for family in HYBRIDS])
def test_matches_transformers_through_odd_chunks_prefix_hits_and_preemption(hybrid, family):
    folder = hybrid(family)
    engine = start(folder, max_num_batched_tokens=37, queue_depth=2)
    error, hits = two_turns(engine, folder)
    assert error < TOLERANCE and hits == [16, 16, 48, 64]

    cramped = start(folder, max_num_batched_tokens=13, num_gpu_blocks_override=blocks_for(engine, 3, 80))
    if "mamba" in family:
        preempt_every_ninth_step(cramped)
    assert two_turns(cramped, folder)[0] < TOLERANCE
    assert cramped.stats().preemptions


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU's tiles depend on these sizes")
def test_the_published_head_sizes_with_long_prompts(tmp_path):
    sizes = dict(head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128)
    folder = write_hybrid(tmp_path, "qwen3.5", **sizes, max_position_embeddings=4096)
    engine, sent = (
        start(folder, dtype="float16", block_size=64, max_num_batched_tokens=1024),
        prompts(1500, 333, 9),
    )
    replies = run(engine, greedy(sent, 70, logprobs=0))
    later = [[*prompt, *reply["tokens"], 5] for prompt, reply in zip(sent, replies, strict=True)]
    again = run(engine, greedy(later, 3, logprobs=0))
    assert worst_error(folder, sent + later, replies + again) < 0.03
    assert [reply["started"].cached_tokens for reply in again] == [1536, 384, 64]


@pytest.mark.slow
@pytest.mark.parametrize("family", [case("qwen3.5", on_gpu=True), *nightly("qwen3.5-moe")])
def test_the_published_layout_with_an_image_and_an_mtp_head(tmp_path, family):
    name, text = HYBRIDS[family]
    name, image_token, grid = name.removesuffix("Text"), 511, (1, 6, 12)
    tower = dict(depth=1, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=64, patch_size=4)
    config = getattr(transformers, f"{name}Config")(
        text_config=text, vision_config=tower, image_token_id=image_token
    )
    torch.manual_seed(0)
    model = randomize(getattr(transformers, f"{name}ForConditionalGeneration")(config)).requires_grad_(False)
    model.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.zeros(64, 128)}, weights)

    pixels, prompt = torch.randn(72, 96), [*range(9), *[image_token] * 18, *range(20, 32)]
    image = Media(b"key", 9, 18, tuple(pixels.shape), pixels.numpy().tobytes(), grid)
    engine = start(str(tmp_path), max_num_batched_tokens=19)
    for hit in 0, 32:
        (reply,) = run(engine, [Request(0, prompt, 4, Sampling(logprobs=0), media=(image,))])
        ids = torch.tensor([prompt + reply["tokens"][:-1]])
        inputs = dict(pixel_values=pixels, image_grid_thw=torch.tensor([grid]))
        logits = model(ids, **inputs, mm_token_type_ids=(ids == image_token).int(), use_cache=False).logits
        expected = logits[0, -4:].log_softmax(-1)[range(4), reply["tokens"]].tolist()
        assert [entry.logprob for entry in reply["logprobs"]] == pytest.approx(expected, abs=TOLERANCE)
        assert reply["started"].cached_tokens == hit

    # The same checkpoint as a draft model is read without its tower.
    drafts = dict(model=str(tmp_path), num_speculative_tokens=2, adaptive=False)
    engine = start(str(tmp_path), language_model_only=True, speculative_config=drafts)
    run(engine, greedy([list(range(9))], 7))
    assert sum(engine.stats().accepted_drafts) == 4 and engine.info.media is None


@pytest.mark.slow
@pytest.mark.parametrize("family", [case("qwen3.5", on_gpu=True), "lfm2", "granite4", "jamba"])
@pytest.mark.parametrize("fault", ["stale state", "snapshot one token off"])
def test_a_planted_fault_is_noticed(hybrid, monkeypatch, family, fault):
    if fault == "stale state":
        swap_restored_states(monkeypatch)
    else:
        positions = SnapshotPlan.open_positions
        monkeypatch.setattr(
            SnapshotPlan, "open_positions", lambda plan: [each and each - 1 for each in positions(plan)]
        )
    engine, sent = start(hybrid(family)), prompts(40, 39)
    with torch.inference_mode():
        engine._executor._caches[0].pool.zero_()  # so that the result is wrong, and not merely NaN
    assert worst_error(hybrid(family), sent, run(engine, greedy(sent, 3, logprobs=0))) < TOLERANCE
    replies = run(engine, greedy(sent, 3, logprobs=0))
    assert [reply["started"].cached_tokens for reply in replies] == [32, 32]
    assert worst_error(hybrid(family), sent, replies) > 20 * TOLERANCE


@pytest.mark.slow
@pytest.mark.gpu
def test_attention_never_gets_a_block_with_a_state_left_in_it(hybrid):
    """A kernel reads whole tiles past the context, and float32 read as 16 bits has NaNs."""
    settings = dict(dtype="bfloat16", max_num_batched_tokens=37, kv_offloading_size=0.01)
    engine = start(
        hybrid(), **settings, num_gpu_blocks_override=blocks_for(start(hybrid(), **settings), 2, 96)
    )
    tables, pool = engine._scheduler.kv_cache.managers[0].tables, engine._executor._caches[0].pool
    held_a_state, reused = set(), set()
    for index, prompt in enumerate(prompts(20, 41, 35, 20, 70, 41)):
        engine.add(Request(index, prompt, 4))
        while engine.busy:
            engine.step()
            for blocks in tables.values():
                assert pool[:, list(blocks.values())].abs().max() < 100
                reused |= held_a_state & set(blocks.values())
            for blocks in engine._scheduler.kv_cache.recurrent.tables.values():
                held_a_state |= set(blocks.values())
    assert reused and engine.stats().external_hit_tokens


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize("family", [case("qwen3.5", on_gpu=True), *nightly("lfm2", "nemotron-h", "jamba")])
def test_rejected_drafts_and_held_tokens_leave_no_trace(tmp_path, family, method):
    folder = write_hybrid(tmp_path, family, vocab_size=8)
    drafts = NGRAM | dict(method=method, model=folder if method == "draft_model" else None)
    engine = start(folder, speculative_config=drafts, queue_depth=2)
    masks, num_masked_steps = engine._scheduler.masks, 0
    collect = masks.collect

    def hold_every_third(step, drafts):
        nonlocal num_masked_steps
        num_masked_steps += 1
        collected = collect(step, drafts)
        if num_masked_steps % 3 == 1:
            collected.held_slots += step.slots[step.masked].tolist()
        return collected

    masks.collect = hold_every_third
    sent = [[token % 8 for token in prompt] for prompt in prompts(16, 1, 21)]
    requests = greedy(sent, 40, logprobs=0)
    masked = LogitsProcessors(allowed_token_ids=list(range(8)))
    requests[:2] = [replace(request, logits_processors=masked) for request in requests[:2]]
    replies = run(engine, requests)
    later = [prompt + reply["tokens"] for prompt, reply in zip(sent, replies, strict=True)]
    again = run(engine, greedy(later, 3, logprobs=0))
    assert worst_error(folder, sent + later, replies + again) < TOLERANCE
    assert [reply["started"].cached_tokens for reply in again] == [48, 32, 48]
    accepted, drafted = sum(engine.stats().accepted_drafts), engine.stats().draft_tokens
    assert num_masked_steps > 9 and accepted > 0
    assert (accepted == drafted) == (method == "draft_model")  # the model itself is never wrong


@pytest.mark.gpu
def test_a_hybrid_drafts_for_a_hybrid_from_a_state_that_is_never_stale(hybrid):
    """The drafter is the model itself, so each of its drafts must be accepted."""
    drafts = dict(model=hybrid(), num_speculative_tokens=3, adaptive=False)
    engine = start(hybrid(), speculative_config=drafts, max_num_batched_tokens=37, queue_depth=2)
    assert two_turns(engine, hybrid())[0] < TOLERANCE
    assert sum(engine.stats().accepted_drafts) == engine.stats().draft_tokens > 30


@pytest.mark.gpu
def test_a_shallower_hybrid_drafts_for_a_deeper_one(tmp_path):
    """Their blocks differ in pages. The deeper one's last layers add nothing, so no draft may be wrong."""
    deep, shallow = (
        write_hybrid(tmp_path / str(n), "qwen3.5", num_hidden_layers=2 * n, layer_types=[LINEAR, FULL] * n)
        for n in (3, 2)
    )
    tensors = {name: 0 * tensor for name, tensor in load_file(f"{deep}/model.safetensors").items()}
    save_file(tensors | load_file(f"{shallow}/model.safetensors"), f"{deep}/model.safetensors")
    engine = start(deep, speculative_config=dict(model=shallow, num_speculative_tokens=3, adaptive=False))
    assert two_turns(engine, deep)[0] < TOLERANCE
    assert sum(engine.stats().accepted_drafts) == engine.stats().draft_tokens > 30


def test_a_model_on_transformers_code_drafts(tiny_model):
    folder, sent = tiny_model("llama"), prompts(7, 33)
    drafts = dict(model=folder, num_speculative_tokens=3, adaptive=False)
    engine = start(folder, model_impl="transformers", speculative_config=drafts)
    assert worst_error(folder, sent, run(engine, greedy(sent, 20, logprobs=0))) < TOLERANCE
    assert sum(engine.stats().accepted_drafts) == engine.stats().draft_tokens > 20


def test_an_eagle3_head_drafts_for_a_hybrid(tmp_path):
    sizes = dict(vocab_size=VOCAB, hidden_size=HIDDEN, num_hidden_layers=6, layer_types=[LINEAR, FULL] * 3)
    folder, sent = write_hybrid(tmp_path / "model", "qwen3.5", **sizes), [[1, 2, 3] * 7, [4] * 9]
    (tmp_path / "head").mkdir()
    drafts = dict(
        method="eagle3", model=write_head(tmp_path / "head"), num_speculative_tokens=3, adaptive=False
    )
    engine = start(folder, speculative_config=drafts)
    assert worst_error(folder, sent, run(engine, greedy(sent, 20, logprobs=0))) < TOLERANCE
    assert engine.stats().draft_tokens > 20


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5-moe", "qwen3-next"])
def test_block_fp8_with_the_narrow_projections_left_out_as_published(hybrid, tmp_path, family):
    stored, rounded = (shutil.copytree(hybrid(family), tmp_path / name) for name in ("stored", "rounded"))
    tensors, quantized, size = load_file(stored / "model.safetensors"), {}, 32
    for name, weight in tensors.items():
        if name.endswith(("_proj.weight", "_qkv.weight", "_z.weight", "_qkvz.weight")):
            blocks = weight.unflatten(1, (-1, size)).unflatten(0, (-1, size))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            quantized |= {name: codes.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
            weight.copy_((codes.float() * scales).view(weight.shape))
    save_file(tensors, rounded / "model.safetensors")
    save_file(tensors | quantized, stored / "model.safetensors")
    fp8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[size, size])
    config = json.loads((stored / "config.json").read_text()) | {"quantization_config": fp8}
    (stored / "config.json").write_text(json.dumps(config))
    assert two_turns(start(str(stored)), rounded)[0] < TOLERANCE


def test_a_hybrid_cannot_draft_for_a_model_without_a_state(hybrid, tiny_model):
    with pytest.raises(ConfigError, match="a draft model with recurrent layers"):
        start(tiny_model(), speculative_config=dict(model=hybrid(), num_speculative_tokens=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3.5", {}),
        ("qwen3-next", {}),
        pytest.param("qwen3.5", GLOO | dict(tensor_parallel_size=2), marks=pytest.mark.nightly),
    ],
)
def test_lora_changes_every_projection(hybrid, tmp_path, family, layout):
    inputs = [f"in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")]
    base = AutoModelForCausalLM.from_pretrained(hybrid(family))
    write_adapter(tmp_path / "lora", base, 4, [*EVERY, *inputs, "out_proj"]).save_pretrained(
        tmp_path / "merged"
    )
    engine = start(hybrid(family), enable_lora=True, lora_modules=[f"one={tmp_path}/lora"], **layout)
    sent = prompts(40) * 2
    plain, adapted = greedy(sent, 4, logprobs=0)
    replies = run(engine, [plain, replace(adapted, adapter=engine.info.adapters["one"][0])])
    assert worst_error(hybrid(family), sent[:1], replies[:1]) < TOLERANCE
    assert worst_error(tmp_path / "merged", sent[1:], replies[1:]) < TOLERANCE
    assert worst_error(hybrid(family), sent[1:], replies[1:]) > 100 * TOLERANCE


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3.5-moe", dict(tensor_parallel_size=2)),
        ("qwen3-next", dict(tensor_parallel_size=2, enable_expert_parallel=True)),
        ("qwen3.5", dict(pipeline_parallel_size=2)),
        ("nemotron3-latent", dict(tensor_parallel_size=2, enable_expert_parallel=True)),
    ],
    ids=["tensor", "expert", "pipeline", "latent experts"],
)
def test_several_workers(hybrid, family, layout):
    error, hits = two_turns(
        start(hybrid(family), max_num_batched_tokens=37, **GLOO, **layout), hybrid(family)
    )
    assert error < TOLERANCE and hits == [16, 16, 48, 64]


@pytest.mark.nightly
def test_pipeline_stages_that_have_one_kind_of_layer_each(tmp_path):
    folder = write_hybrid(tmp_path, "qwen3.5", layer_types=[LINEAR, LINEAR, FULL, FULL])
    assert two_turns(start(folder, pipeline_parallel_size=2, **GLOO), folder)[0] < TOLERANCE


@pytest.mark.nightly
def test_a_pipeline_stage_of_only_moe_layers_is_refused(hybrid):
    with pytest.raises(ConfigError, match="lower pipeline_parallel_size"):
        start(hybrid("nemotron3"), pipeline_parallel_size=3, **GLOO)


def test_a_tensor_parallel_size_must_divide_the_key_heads(hybrid):
    with pytest.raises(ConfigError, match=r"these do: 1, 2$"):
        start(hybrid(), tensor_parallel_size=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [case("qwen3.5", on_gpu=True), "qwen3.5-moe", *nightly("lfm2-moe", "granite4-moe", "nemotron3", "jamba")],
)
def test_batch_invariance_holds_through_chunks_snapshots_preemption_and_drafts(hybrid, family):
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    fixed, (prompt, *others) = dict(batch_invariant=True, dtype=dtype), prompts(45, 3, 29)
    probe = Request(9, prompt, 24, Sampling(temperature=0.8, seed=7, logprobs=3))
    roomy = start(hybrid(family), **fixed)
    (alone,) = run(roomy, [probe])
    cramped = start(
        hybrid(family), **fixed, max_num_batched_tokens=13, num_gpu_blocks_override=blocks_for(roomy, 3, 128)
    )
    for engine in roomy, cramped, start(hybrid(family), **fixed, speculative_config=NGRAM):
        reply = run(engine, [*greedy(others, 60), probe])[-1]
        assert (reply["tokens"], reply["logprobs"]) == (alone["tokens"], alone["logprobs"])
    assert roomy.stats().prefix_hit_tokens and cramped.stats().preemptions
