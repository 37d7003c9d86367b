"""After an update, an engine gives the bits of one that started on the new weights."""

from itertools import count

import pytest
import torch
import transformers
from tiny_checkpoints import QUANTIZED, case, config_of, rewritten
from tiny_encoder_decoders import CONFIGS as ENCODER_DECODERS
from tiny_encoder_decoders import Model, requests_of
from tiny_engines import TOLERANCE, prompts, start, worst_error, zero_weights
from tiny_hybrids import HYBRIDS, write_hybrid
from tiny_media_models import CONFIGS, IMAGE, Family
from tiny_models import FAMILIES, greedy, randomize, run, write_tiny_model
from tiny_mtp import write_with_mtp

from paceline.config import ConfigError
from paceline.core.control import EngineControl
from paceline.engine import start_engine
from paceline.messages import Pooling, Request, Sampling
from paceline_kernels.cpu import packing
from paceline_kernels.norm import Norm

PROMPT = prompts(40)[0]
ids = count()


def answer(control, prompt=PROMPT):
    (reply,) = run(control, [Request(next(ids), prompt, 4, Sampling(logprobs=0))])
    return reply["finish"], reply["tokens"], [entry.logprob for entry in reply["logprobs"]]


def trained(folder, destination=None):
    """transformers' model of a checkpoint with every parameter moved, saved if there is a destination."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    noise = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += torch.randn(parameter.shape, generator=noise) / 30
    if destination:
        model.save_pretrained(destination)
    return model


def check_both_sources(folder, tmp_path, **settings):
    model, control = trained(folder, tmp_path / "new"), EngineControl(start(folder, **settings))
    old, new = answer(control), answer(start(str(tmp_path / "new"), **settings))
    assert old != new
    control.update_from_tensors(model.named_parameters()).result()
    assert answer(control) == new  # and so no block of the old weights was reused
    control.update_from_checkpoint(None).result()
    assert answer(control) == old
    control.update_from_checkpoint(str(tmp_path / "new")).result()
    assert answer(control) == new
    return model, new


def test_updates_on_a_cpu_leave_no_packed_weights_behind(tiny_model):
    control = EngineControl(start(tiny_model(), device="cpu"))
    room = len(packing._slabs._rest)
    control.update_from_checkpoint(None).result()
    assert len(packing._slabs._rest) == room


QUICK = ("qwen2", "mixtral", "gemma4-moe", "qwen3.5")


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in QUICK else [pytest.mark.nightly])
        for name in (*FAMILIES, *HYBRIDS, *CONFIGS)
    ],
)
def test_every_family_takes_named_parameters_and_folders(family, tmp_path):
    folder = tmp_path / "old"
    if family in CONFIGS:
        Family(family, folder)
    else:
        (write_hybrid if family in HYBRIDS else write_tiny_model)(folder, family)
    if family == "Whisper":
        control = EngineControl(start(str(folder)))
        control.update_from_tensors(trained(folder).named_parameters()).result()
        assert control.refusal() is None
        return
    model, expected = check_both_sources(str(folder), tmp_path)
    control = EngineControl(start(str(folder), load_format="dummy"))  # it cannot know the checkpoint's names
    if model.state_dict().keys() & dict(model.named_buffers()):  # these would stay random
        with pytest.raises(ConfigError, match="the update lacks"):
            control.update_from_tensors(model.named_parameters()).result()
    control.update_from_tensors(model.state_dict().items()).result()
    assert answer(control) == expected


@pytest.mark.slow
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_an_encoder_decoder_takes_its_embedding_under_any_names(name, load_format, tmp_path):
    model = Model(name, tmp_path / "old")
    control, trainer = EngineControl(model.start(load_format=load_format)), model.model
    if "Bart" in name:  # no parameter, and so left as it is by the first update
        trainer.final_logits_bias.copy_(trainer.final_logits_bias if load_format == "auto" else 0)

    def save():
        trainer.save_pretrained(tmp_path / "new")
        return control.update_from_checkpoint(str(tmp_path / "new"))

    for update in (
        lambda: control.update_from_tensors(trainer.named_parameters()),
        lambda: control.update_from_tensors(trainer.state_dict().items()),
        save,
    ):
        randomize(trainer)
        update().result()
        requests = requests_of([(9, 2)], max_tokens=4)
        assert model.worst_error(requests, run(control, requests)) < TOLERANCE


def test_bart_takes_a_bias_that_its_checkpoint_lacked(tmp_path):
    def as_published(tensors):
        tensors["model.decoder.embed_tokens.weight"] = tensors.pop("model.shared.weight")
        return {name: each for name, each in tensors.items() if name != "final_logits_bias"}

    model = Model("Bart", tmp_path / "new")
    control = EngineControl(model.start(str(rewritten(model.folder, tmp_path / "old", as_published))))
    requests = requests_of([(9, 2)], max_tokens=4)
    assert model.worst_error(requests, run(control, requests)) > 0.1
    control.update_from_checkpoint(model.folder).result()
    assert model.worst_error(requests, run(control, requests)) < TOLERANCE


def test_no_dummy_weight_outlasts_the_first_update(tmp_path):
    family = Family("Gemma3", tmp_path)
    control = EngineControl(start(family.folder, load_format="dummy"))
    text_half = [(name, each) for name, each in family.model.named_parameters() if "vision_tower" not in name]
    with pytest.raises(ConfigError, match=r"the update lacks .* such as .*vision_tower"):
        control.update_from_tensors(text_half).result()
    control.update_from_tensors(family.model.named_parameters()).result()
    control.update_from_tensors(text_half).result()
    request = family.request(0, (20, 30), [0])
    assert family.worst_error([request], run(control, [request])) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        case("llama", dict(quantization="int8"), on_gpu=False, id="int8"),
        case("llama", dict(quantization="fp8", dtype="auto"), on_gpu=True, id="fp8"),
        case("qwen3-moe", dict(quantization="int4", dtype="bfloat16"), on_gpu=False, id="int4-experts"),
        case("llama", dict(dtype="auto", enable_lora=True), on_gpu=False, id="16-bit-with-lora"),
        pytest.param("mixtral", dict(model_impl="transformers"), marks=pytest.mark.nightly),
        pytest.param("gemma2", dict(model_impl="transformers"), marks=pytest.mark.nightly),
    ],
)
def test_weights_are_quantised_and_packed_again(family, settings, tiny_model, tmp_path):
    check_both_sources(tiny_model(family), tmp_path, **settings)


def test_an_updated_engine_agrees_with_the_trainer(tiny_model, tmp_path):
    control = EngineControl(start(tiny_model(), load_format="dummy"))
    model = trained(tiny_model(), tmp_path)
    control.update_from_tensors(reversed([*model.named_parameters(), *model.named_buffers()])).result()
    assert worst_error(tmp_path, [PROMPT], run(control, greedy([PROMPT], 4, logprobs=0))) < TOLERANCE


def test_dummy_experts_take_a_checkpoint_that_numbers_them(tiny_model):
    folder = tiny_model("qwen3-moe")
    control = EngineControl(start(folder, load_format="dummy"))
    control.update_from_checkpoint(folder).result()
    assert answer(control) == answer(start(folder))


def test_a_cpu_keeps_more_bits_than_a_bfloat16_checkpoint_had(tiny_model, tmp_path):
    rounded = rewritten(
        tiny_model(), tmp_path / "old", lambda old: {name: each.bfloat16() for name, each in old.items()}
    )
    control = EngineControl(start(str(rounded), dtype="auto"))
    control.update_from_checkpoint(tiny_model()).result()
    assert answer(control) == answer(start(tiny_model(), dtype="auto"))


QUICK_FORMATS = ("gptq-act-order", "fp8-block-experts", "modelopt-nvfp4-stacked")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each.name, marks=[] if each.name in QUICK_FORMATS else [pytest.mark.nightly])
        for each in sorted(QUANTIZED.iterdir())
    ],
)
def test_a_quantised_checkpoint_is_unpacked_again(name):
    engine = start_engine(config_of(QUANTIZED / name))
    control, prompt = EngineControl(engine), list(range(3, 20))
    before = answer(control, prompt)
    zero_weights(engine)
    assert answer(control, prompt) != before
    control.update_from_checkpoint(None).result()
    assert answer(control, prompt) == before


def test_a_pooling_model_takes_new_weights(tmp_path):
    config = transformers.BertConfig(
        vocab_size=512, hidden_size=48, num_hidden_layers=1, intermediate_size=64
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    control, model = EngineControl(start(str(tmp_path), max_model_len=64)), trained(tmp_path)
    control.update_from_tensors(model.named_parameters()).result()
    control.add(Request(0, PROMPT, 1, pooling=Pooling(activation=False)))
    found = torch.frombuffer(bytearray(control.step().vectors[0]), dtype=torch.float32)
    torch.testing.assert_close(found, model(torch.tensor([PROMPT])).logits[0], atol=TOLERANCE, rtol=0)


def test_towers_may_be_absent_and_old_image_embeddings_are_dropped(tmp_path):
    family = Family("Gemma3", tmp_path / "old")
    control, request = EngineControl(start(family.folder)), family.request(0, (20, 30), [0])
    run(control, [request])
    for left_out in ("vision_tower", "nothing"):
        family.model.requires_grad_(False)
        sent = [(name, each) for name, each in family.model.named_parameters() if left_out not in name]
        for _, parameter in sent:
            parameter *= 1.1
        control.update_from_tensors(sent).result()
        assert family.worst_error([request], run(control, [request])) < TOLERANCE


@pytest.mark.nightly
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_tower_takes_new_weights(name, load_format, tmp_path):
    family = Family(name, tmp_path)
    control, request = (
        EngineControl(start(family.folder, load_format=load_format)),
        family.request(0, (20, 30), [0]),
    )
    randomize(family.model).get_output_embeddings().weight[IMAGE] = 0
    control.update_from_tensors(family.model.state_dict().items()).result()
    assert family.worst_error([request], run(control, [request])) < TOLERANCE


def test_an_mtp_head_may_be_absent(tmp_path):
    folder = write_with_mtp(tmp_path / "old", "qwen3.5")
    engine = start(folder, speculative_config=dict(method="mtp", num_speculative_tokens=2))
    control = EngineControl(engine)
    control.update_from_tensors(trained(folder, tmp_path / "new").named_parameters()).result()
    assert worst_error(tmp_path / "new", [PROMPT], run(control, greedy([PROMPT], 6, logprobs=0))) < TOLERANCE


def test_tied_weights_may_come_under_either_name_or_both_if_equal(tiny_model):
    folder = tiny_model("qwen2")
    control, state = EngineControl(start(folder)), trained(folder).state_dict()
    control.update_from_tensors(state.items()).result()
    expected = answer(control)
    control.update_from_checkpoint(None).result()
    control.update_from_tensors(each for each in state.items() if "embed_tokens" not in each[0]).result()
    assert answer(control) == expected
    with pytest.raises(ConfigError, match=r"lm_head\.weight and model\.embed_tokens\.weight differ"):
        control.update_from_tensors((state | {"lm_head.weight": -state["lm_head.weight"]}).items()).result()


def test_after_an_update_breaks_off_only_a_whole_one_brings_the_engine_back(tiny_model):
    control, pairs = EngineControl(start(tiny_model())), list(trained(tiny_model()).named_parameters())
    before = answer(control)

    def broken():
        yield from pairs[:9]
        raise OSError("the trainer died")

    with pytest.raises(OSError, match="the trainer died"):
        control.update_from_tensors(broken(), "1").result()
    assert answer(control)[0] == "error" and "incomplete" in control.refusal()
    with pytest.raises(ConfigError, match=r"the update lacks 9 of the model's tensors, such as model\.embed"):
        control.update_from_tensors(pairs[9:], "2").result()  # the two together are not one version
    assert (answer(control)[0], control.get_weight_version()) == ("error", "default")
    control.update_from_checkpoint(None, "3").result()
    assert (answer(control), control.get_weight_version()) == (before, "3")


def test_a_bad_checkpoint_or_first_tensor_changes_nothing(tiny_model, tmp_path):
    control, name = EngineControl(start(tiny_model())), "model.layers.2.mlp.up_proj.weight"
    before = answer(control)

    def folder(change):
        doubled = lambda old: change({key: 2 * each for key, each in old.items()})  # noqa: E731
        return str(rewritten(tiny_model(), tmp_path, doubled))

    changes = {
        f"lacks 1 of the model's tensors, such as {name}": lambda new: {k: new[k] for k in new if k != name},
        r"has shape \[3, 96\], but the model's is \[160, 96\]": lambda new: new | {name: new[name][:3]},
        "holds torch.int8": lambda new: new | {name: new[name].to(torch.int8)},
        "the model has no tensor value_head.weight": lambda new: new | {"value_head.weight": torch.ones(1)},
    }
    for message, change in changes.items():
        with pytest.raises(ConfigError, match=message):
            control.update_from_checkpoint(folder(change)).result()
    with pytest.raises(ConfigError, match="absent/folder"):
        control.update_from_checkpoint(str(tmp_path / "absent/folder")).result()
    with pytest.raises(ConfigError, match="the model has no tensor v_head"):
        control.update_from_tensors([("v_head", torch.ones(3))]).result()
    assert answer(control) == before


def test_a_family_that_computes_outside_derive_refuses_updates(tiny_model, monkeypatch):
    def load_rms_norm(source, size, eps):
        weight = source.tensor("weight", size)
        source.checkpoint.wait()
        return Norm(weight * 1, eps)

    monkeypatch.setattr("paceline.models.llama.load_rms_norm", load_rms_norm)
    control = EngineControl(start(tiny_model(), enable_sleep_mode=True))
    before = answer(control)
    with pytest.raises(ConfigError, match=r"computes from model\.norm\.weight outside Source\.derive"):
        control.update_from_checkpoint(None).result()
    assert answer(control) == before


@pytest.mark.nightly
@pytest.mark.parametrize(
    "layout",
    [
        dict(tensor_parallel_size=2),
        dict(tensor_parallel_size=2, enable_expert_parallel=True),
        dict(pipeline_parallel_size=2),
    ],
)
def test_each_worker_takes_its_shard(layout, tiny_model, tmp_path):
    folder = tiny_model("mixtral")
    workers = dict(distributed_backend="gloo", enforce_eager=True, enable_sleep_mode=True)
    engine = start(folder, **workers, **layout)
    control = EngineControl(engine)

    def error(reference):
        return worst_error(reference, [PROMPT], run(control, greedy([PROMPT], 4, logprobs=0)))

    try:
        control.update_from_tensors(trained(folder, tmp_path).named_parameters()).result()
        assert error(tmp_path) < TOLERANCE
        control.sleep(2).result()
        control.wake_up().result()
        assert answer(control)[0] == "error"
        control.update_from_checkpoint(folder).result()
        assert error(folder) < TOLERANCE
    finally:
        engine._executor.close()
