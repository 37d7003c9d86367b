"""paceline as an lm-eval model, against lm-eval's own `hf` model."""

import pytest

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def answers():
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    import paceline.lm_eval_model  # noqa: F401

    usual, given = f"pretrained={SMOLLM2},dtype=float32", {"batch_size": 1, "device": "cpu"}
    models = [
        get_model("paceline").create_from_arg_string(f"{usual},max_model_len=64", given),
        get_model("hf").create_from_arg_string(f"{usual},max_length=62", given),
    ]

    def ask(kind, *arguments):
        return [getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments]) for model in models]

    ask.models = models
    return ask


def test_generation(answers):
    chat = [{"role": "user", "content": "Say hello."}]
    templated, expected = (model.apply_chat_template(chat) for model in answers.models)
    assert templated == expected
    ours, theirs = answers(
        "generate_until",
        ("One, two, three,", {"until": [" six"], "max_gen_toks": 12, "do_sample": False}),
        (templated, {"until": [], "max_gen_toks": 12, "do_sample": False}),
    )
    assert ours == theirs and ours[0] == " four, five,"
    with pytest.raises(ValueError, match="max_model_len is 64"):
        answers("generate_until", ("One, two,", {"until": [], "max_gen_toks": 64}))


def test_log_likelihoods(answers):
    ours, theirs = answers(
        "loglikelihood", ("One, two,", " three"), ("One, two, ", "green cats"), ("", "Hello")
    )
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs] == [True, False, False]


def test_a_text_longer_than_the_context(answers):
    ours, theirs = answers("loglikelihood_rolling", (" ".join(map(str, range(50))),), ("Short.",))
    assert ours == pytest.approx(theirs, rel=1e-4)
