from pathlib import Path

import pytest
from answering_server import TOKENIZER, answering, write_tokenizer
from made_runs import MadeRun

import paceline_bench
from paceline_bench.accuracy.fidelity import FidelityCheck
from paceline_bench.accuracy.reference import (
    ReferenceLogprobs,
    TokenSequence,
    score_in_this_process,
    score_sequences,
)
from paceline_bench.accuracy.stored import Generation, Generations
from paceline_bench.checkpoints.locate import weights_path, write_if_random
from paceline_bench.comparisons.measurement import failed_fidelity
from paceline_bench.results.records import PassInfo, Record, Sample
from paceline_bench.results.summary import build_row
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.accuracy import FidelityLimits
from paceline_bench.suite.schema import Suite

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
A, B = TOKENIZER.encode(" a b").ids


def judged(alone=0.0, batched=0.0, text=0.0, dtype="bfloat16", limits=None, timed=(), top=A):
    """Judge a server with these errors in each group of requests, and return its pass.

    The reference gives token A a log-probability of -1 and any other -5. In bfloat16 it is off by 0.01.
    """
    generations = [
        Generation(
            group=group,
            context=[n],
            tokens=[A] * count,
            logprobs=[-1 - error] * count,
            top_texts=[" a"] * count,
        )
        for n, (group, error, count) in enumerate(
            [("alone", alone, 4), ("batched", batched, 400), ("text", text, 4)]
        )
    ]
    stored = Generations(reference="m", limits=limits, timed_samples=8, generations=generations)
    info = PassInfo(cell=MadeRun(Path()).cell("e", "f", "fidelity"))
    check = FidelityCheck(
        info, stored, TOKENIZER, dtype, [Sample(prompt_token_ids=[9], output_text=t) for t in timed]
    )

    def scored(sequence):
        off, count = 0.01 * (sequence.dtype == "bfloat16"), len(sequence.tokens)
        return ReferenceLogprobs(
            [(-1 if token == A else -5) + off for token in sequence.tokens], [top] * count, [-1] * count
        )

    check.judge({sequence: scored(sequence) for sequence in check.sequences()})
    return info


def test_the_limit_is_twice_the_references_own_error_with_a_floor():
    assert not judged(0.019, 0.019).problems and judged(0.019, 0.021).problems
    assert not judged(1e-4, 1e-4, dtype="float32").problems and judged(0, 3e-4, dtype="float32").problems


def test_a_fault_at_batch_1_is_not_averaged_away():
    info = judged(alone=0.1)
    assert (
        info.measured["mean_error"] < info.measured["error_limit"]
        and "one at a time" in info.problems[0].text
    )


def test_a_test_that_scores_no_text_gets_no_note_about_perplexity():
    info = judged()
    del info.measured["perplexity"]
    row = build_row(info.cell, [Record(info)], 1, [])
    assert (row.headline, row.notes) == (["mean_error", "top1_agreement"], [])


def test_stated_limits_replace_the_references():
    limits = FidelityLimits(mean_error=0.2, top1_agreement=0.93, perplexity_ratio=1.04)
    assert not judged(0.1, 0.1, 0.03, limits=limits).problems
    (perplexity,) = judged(text=0.05, limits=limits).problems
    assert perplexity.text == "Perplexity is 1.051 times float32's, above 1.04."
    (agreement,) = judged(limits=limits, top=B).problems
    assert agreement.text == "Top-1 agreement is 0.0%, below 93.0%."


def test_an_engine_that_is_wrong_only_when_timed_fails():
    assert judged(timed=[" a" * 20]).measured["timed_top1_agreement"] == 1
    assert "10 of 20 tokens sampled from the timed tests" in judged(timed=[" a b" * 10]).problems[0].text


def test_text_that_hides_its_tokens_is_not_held_against_an_engine():
    assert not judged(timed=[" a a\ufffd b b b b"]).problems
    assert not judged(timed=[" a ab ab ab ab"]).problems  # " a", then "b", reads as " ab"


@pytest.mark.slow
def test_a_failure_to_score_loses_nothing_and_passes_nothing(tmp_path, monkeypatch, patience):
    def fail(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr("paceline_bench.accuracy.evaluate.score_sequences", fail)
    logprobs = {"logprobs": {"content": [{"id": A, "logprob": -1}] * 64}}
    with answering(lambda _: logprobs) as able, answering(lambda _: "a") as unable:
        engines = {
            name: {"kind": "openai", "url": s.url} for name, s in {"able": able, "unable": unable}.items()
        }
        timed = {
            "name": "t",
            "type": "serving",
            "workload": {"num_prompts": 1, "input_len": 8, "output_len": 1},
        }
        tests = [timed, {"name": "f", "type": "fidelity"}]
        suite = Suite.model_validate(
            {"model": write_tokenizer(tmp_path / "m"), "engines": engines, "tests": tests}
        )
        rows = run_suite(suite, tmp_path / "run").rows
    assert [row.status for row in rows] == ["ok", "ok", "invalid", "skipped"]
    assert rows[2].problems == ["The reference has not scored this: out of memory"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logprob", "count", "message"), [(None, 64, "no finite"), (-1, 1, "1 tokens of 64")]
)
def test_an_engine_that_sends_nothing_to_judge_is_not_ranked(tmp_path, monkeypatch, logprob, count, message):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path.parent / "first use"))  # No server has written it yet.
    with answering(lambda _: {"logprobs": {"content": [{"id": A, "logprob": logprob}] * count}}) as server:
        engines = {"e": {"kind": "openai", "url": server.url}}
        suite = {"model": "random:tiny", "engines": engines, "tests": [{"name": "f", "type": "fidelity"}]}
        (row,) = run_suite(Suite.model_validate(suite), tmp_path).rows
    assert message in row.problems[0] and failed_fidelity([row]) == {("e", "random:tiny")}


@pytest.mark.slow
def test_batched_scoring_equals_a_plain_forward_pass(tmp_path):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    exact = [
        TokenSequence(tuple(range(1, context + 1)), tuple(range(20, 20 + n)))
        for context, n in ((1, 9), (30, 2), (7, 7))
    ]
    scored = score_in_this_process(str(tmp_path), {*exact, rough := exact[0]._replace(dtype="bfloat16")})
    model = LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for sequence in exact:
        logits = model(torch.tensor([sequence.context + sequence.tokens])).logits[
            0, len(sequence.context) - 1 : -1
        ]
        expected = [
            row[token].item() for row, token in zip(logits.log_softmax(-1), sequence.tokens, strict=True)
        ]
        assert scored[sequence].logprobs == pytest.approx(expected, abs=1e-5)
        assert scored[sequence].top_ids == logits.argmax(-1).tolist()
    assert scored[rough].logprobs != pytest.approx(scored[exact[0]].logprobs, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("stored_as", [{}, {"quantization_config": {"quant_method": "mxfp4"}}])
def test_float32_scores_need_no_float32_copy_of_the_layers(tmp_path, monkeypatch, stored_as):
    import torch
    from transformers import GptOssConfig

    from paceline_bench.accuracy import reference
    from paceline_bench.checkpoints.write_random import write_checkpoint

    sizes = dict(vocab_size=300, hidden_size=64, intermediate_size=64, head_dim=16, num_local_experts=4)
    config = GptOssConfig(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    config.architectures, config.dtype = ["GptOssForCausalLM"], "bfloat16"
    write_checkpoint(config.to_dict() | stored_as, tmp_path)
    sequence = TokenSequence((5, 6, 7), tuple(range(20, 40)))
    loaded_in_float32 = score_in_this_process(str(tmp_path), {sequence})[sequence]

    models, score_batch = [], reference._score_batch
    monkeypatch.setattr(reference, "_score_batch", lambda *args: models.append(args[0]) or score_batch(*args))
    for wanted in {sequence}, {sequence, sequence._replace(dtype="bfloat16")}:
        widened = score_in_this_process(str(tmp_path), wanted, may_widen=True)[sequence]
        assert widened.logprobs == pytest.approx(loaded_in_float32.logprobs, abs=2e-6)
        assert models[-1].model.layers[1].mlp.experts.down_proj.dtype == torch.bfloat16


@pytest.mark.gpu
def test_an_fp8_checkpoint_is_scored_on_a_gpu_as_on_a_cpu(tmp_path, monkeypatch):
    import torch
    from transformers import LlamaConfig

    from paceline_bench.checkpoints.write_random import write_checkpoint

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    config = LlamaConfig(num_hidden_layers=2, vocab_size=300, hidden_size=256, intermediate_size=256)
    config.architectures, config.dtype = ["LlamaForCausalLM"], "bfloat16"
    block_fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    write_checkpoint(config.to_dict() | {"quantization_config": block_fp8}, tmp_path)
    sequence = TokenSequence((5, 6, 7), tuple(range(20, 40)))
    on_gpu = score_in_this_process(str(tmp_path), {sequence})[sequence]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    on_cpu = score_sequences(str(tmp_path), {sequence}, may_widen=False)[sequence]
    assert on_gpu.logprobs == pytest.approx(on_cpu.logprobs, abs=2e-5)


@pytest.mark.slow
def test_a_16_bit_server_leaves_a_float32_servers_reference_exact(tmp_path):
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    sizes = dict(vocab_size=64, hidden_size=88, intermediate_size=64, num_hidden_layers=2, head_dim=16)
    Gemma3ForCausalLM(Gemma3TextConfig(**sizes)).bfloat16().save_pretrained(tmp_path)
    sequence = TokenSequence((5, 6, 7), tuple(range(20, 40)))
    alone = score_in_this_process(str(tmp_path), {sequence})
    beside = score_in_this_process(str(tmp_path), {sequence, sequence._replace(dtype="bfloat16")})
    assert beside[sequence] == alone[sequence]  # the square root of 88 is not a bfloat16


@pytest.mark.slow
@pytest.mark.nightly
def test_the_real_engine_passes_and_each_planted_fault_fails(smollm2, tmp_path, patience):
    engines = {name: {"kind": "paceline", "url": url} for name, url in smollm2.items()}
    timed = {
        "name": "t",
        "type": "serving",
        "workload": {"num_prompts": 2, "input_len": 64, "output_len": 16},
    }
    small = {"alone": 1, "concurrency": 3, "output_len": 16, "max_input_len": 80, "perplexity_tokens": 90}
    tests = [timed | {"warmup": 0}, {"name": "f", "type": "fidelity", **small}]
    run_suite(
        Suite.model_validate({"model": SMOLLM2, "engines": engines, "tests": tests}),
        tmp_path,
    )
    run = paceline_bench.load(tmp_path)
    rows = run.rows.query("type == 'fidelity'").set_index("engine")
    assert rows.valid.to_dict() == {"sound": True, "rope": False, "dropped": False}
    assert (rows.mean_error[["rope", "dropped"]] > 0.02).all()
    assert rows.loc["sound", ["timed_top1_agreement", "text_top1_agreement"]].tolist() == [1, 1]
    assert rows.perplexity_ratio["sound"] == pytest.approx(1, abs=1e-4)
    assert run.ratios.empty


@pytest.mark.slow
def test_a_penalty_in_the_generation_config_is_no_fault_of_the_engine(tmp_path):
    (model := tmp_path / "model").mkdir()
    write_if_random("random:tiny")
    for file in Path(weights_path("random:tiny")).iterdir():
        if file.name != "generation_config.json":
            (model / file.name).symlink_to(file)
    # So negative a penalty makes a reply repeat its first token.
    (model / "generation_config.json").write_text('{"presence_penalty": -2, "frequency_penalty": -2}')
    timed = {"name": "t", "type": "serving", "workload": {"num_prompts": 2, "input_len": 8, "output_len": 16}}
    fidelity = {"name": "f", "type": "fidelity", "prompts": "random", "alone": 1, "concurrency": 2}
    suite = {"model": str(model), "engines": {"a": {"kind": "paceline"}}, "tests": [timed, fidelity]}
    _, row = run_suite(Suite.model_validate(suite), tmp_path / "run").rows
    assert row.valid and row.metrics["top1_agreement"] > 0.95
