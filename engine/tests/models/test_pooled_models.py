"""Embeddings and classifiers against transformers, on tiny random models. With a GPU, these run on it."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from tiny_engines import CRAMPED, TOLERANCE, prompts, start

from paceline.config import ConfigError
from paceline.core.control import EngineControl
from paceline.messages import Pooling, Request

SIZES = dict(vocab_size=512, hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
OWN = {
    "DistilBert": dict(hidden_dim=96),
    "Qwen3": dict(intermediate_size=96, num_key_value_heads=2, head_dim=16, pad_token_id=0),
    "GPT2": dict(bos_token_id=0, eos_token_id=0, pad_token_id=0),
}
SENT = [*prompts(1, 2, 7, 33, 64, 90, 41, 70, 5, 8), [9, 1, 1, 30, 1, 8]]  # 1 is RoBERTa's padding


def write(folder, family, ending, **changes):
    own = OWN.get(family, dict(intermediate_size=96))
    config = getattr(transformers, f"{family}Config")(**SIZES, **own, max_position_embeddings=100, **changes)
    torch.manual_seed(0)
    model = getattr(transformers, family + ending)(config).eval().requires_grad_(False)
    for key, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1 and key.endswith("weight")), 0.15)
    model.save_pretrained(folder)
    return model


def write_modules(folder, kinds, **pooling):
    modules = [
        dict(type=f"sentence_transformers.models.{kind}", path=f"{index}_{kind}" if index else "")
        for index, kind in enumerate(["Transformer", "Pooling", *kinds])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    for module in modules:
        (folder / module["path"]).mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def pooled(loop, sent, types=None, **ask):
    vectors, finished = {}, {}
    for index, prompt in enumerate(sent):
        loop.add(Request(index, prompt, 1, pooling=Pooling(**ask), token_types=types[index] if types else []))
    while loop.busy:
        output = loop.step()
        vectors, finished = vectors | output.vectors, finished | output.finished
        assert vectors.keys() == finished.keys()
    assert loop.stats().used_blocks == 0
    return torch.stack(
        [torch.frombuffer(bytearray(vectors[at]), dtype=torch.float32) for at in sorted(vectors)]
    )


def states(model):
    return [model.base_model(torch.tensor([prompt])).last_hidden_state[0] for prompt in SENT]


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "Roberta", "XLMRoberta", "DistilBert", "Qwen3", "GPT2"])
def test_classifiers_match_transformers(tmp_path, family):
    model = write(tmp_path, family, "ForSequenceClassification", id2label={0: "a", 1: "c", 2: "b"})
    loop = start(str(tmp_path), max_model_len=96)
    assert (loop.info.task, loop.info.labels, loop.info.vector_size) == ("classify", ("a", "c", "b"), 3)
    types = (
        [random.Random(0).choices([0, 1], k=len(each)) for each in SENT] if loop.info.token_types else None
    )
    extras = [dict(token_type_ids=torch.tensor([each])) for each in types] if types else [{}] * len(SENT)
    logits = torch.cat(
        [model(torch.tensor([each]), **more).logits for each, more in zip(SENT, extras, strict=True)]
    )
    assert_near(pooled(loop, SENT, types, activation=False), logits)
    assert_near(pooled(loop, SENT, types), logits.softmax(1))
    assert (loop.stats().prefix_hit_tokens > 0) == (family in ("Qwen3", "GPT2"))


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_a_cross_encoder_has_a_sigmoid_unless_it_says_otherwise(tmp_path, activation):
    own = dict(num_labels=1, sbert_ce_default_activation_function=activation)
    logits = write(tmp_path, "Bert", "ForSequenceClassification", **own)(torch.tensor(SENT[3:4])).logits
    assert_near(pooled(start(str(tmp_path)), SENT[3:4]), logits if activation else logits.sigmoid())


def test_sentence_transformers_settings_are_followed(tmp_path):
    each = states(write(tmp_path, "Bert", "Model"))
    write_modules(
        tmp_path, ["Dense", "Normalize"], pooling_mode_mean_tokens=True, pooling_mode_cls_token=False
    )
    weight, bias = torch.randn(24, 64) / 8, torch.randn(24)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    (tmp_path / "2_Dense/config.json").write_text(
        '{"activation_function": "torch.nn.modules.activation.Tanh"}'
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 90}')

    loop = start(str(tmp_path), queue_depth=2)
    assert (loop.info.task, loop.info.vector_size, loop.info.max_model_len) == ("embed", 24, 90)
    means = F.linear(torch.stack([own.mean(0) for own in each]), weight, bias).tanh()
    assert_near(pooled(loop, SENT), F.normalize(means))
    assert loop.stats().steps < len(SENT) / 2
    assert_near(pooled(loop, SENT, dimensions=5), F.normalize(means[:, :5]))
    with pytest.raises(ConfigError, match="cannot be updated: its module 2_Dense has weights of its own"):
        EngineControl(loop).update_from_checkpoint(None).result()
    loop = start(str(tmp_path), pooler_config=dict(pooling_type="CLS", normalize=False))
    assert_near(pooled(loop, SENT), F.linear(torch.stack([own[0] for own in each]), weight, bias).tanh())


@pytest.mark.parametrize("ending, mode", [("Model", "mean"), ("ForCausalLM", "lasttoken")])
def test_a_decoder_pools_across_chunks(tmp_path, ending, mode):
    each = states(write(tmp_path, "Qwen3", ending))
    write_modules(tmp_path, [], pooling_mode=mode)
    loop = start(str(tmp_path), **CRAMPED)
    expected = torch.stack([own.mean(0) if mode == "mean" else own[-1] for own in each])
    for _ in range(2):
        assert_near(pooled(loop, SENT), expected)
    assert (loop.stats().prefix_hit_tokens > 0) == (mode == "lasttoken")


@pytest.mark.parametrize(
    "kinds, mode, settings, named",
    [
        (["LayerNorm"], "mean", {}, "LayerNorm"),
        ([], "weightedmean", {}, "weightedmean"),
        ([], "mean", dict(pooler_config=dict(step_tag_id=3)), "step_tag_id"),
        ([], "mean", dict(runner="generate"), "only pools"),
        ([], "mean", dict(convert="classify"), "no classifier"),
        ([], "mean", dict(max_num_batched_tokens=32), "max_num_batched_tokens"),
        ([], "mean", dict(hf_overrides=dict(position_embedding_type="alibi")), "alibi"),
        ([], "mean", dict(hf_overrides=dict(auto_map={"AutoModel": "own.Model"})), "code of its own"),
    ],
)
def test_what_cannot_be_pooled_is_refused_by_name(tmp_path, kinds, mode, settings, named):
    write(tmp_path, "Bert", "Model")
    write_modules(tmp_path, kinds, pooling_mode=mode)
    with pytest.raises(ConfigError, match=named):
        start(str(tmp_path), **settings)


@pytest.mark.parametrize(
    "file, fields",
    [
        ("2_Dense/config.json", dict(use_residual=True)),
        ("2_Dense/config.json", dict(module_input_name="token_embeddings")),
        ("sentence_bert_config.json", dict(transformer_task="fill-mask")),
        ("sentence_bert_config.json", dict(config_args=dict(is_decoder=True))),
    ],
)
def test_a_modules_setting_that_is_not_followed_is_refused(tmp_path, file, fields):
    transformers.BertConfig().save_pretrained(tmp_path)
    write_modules(tmp_path, ["Dense"], pooling_mode="mean")
    (tmp_path / file).write_text(json.dumps(fields))
    with pytest.raises(ConfigError, match=f"{min(fields)} .*{file} is not supported"):
        start(str(tmp_path))


def test_the_tokenizers_length_is_followed(tmp_path):
    write(tmp_path, "Bert", "Model")
    write_modules(tmp_path, [], pooling_mode="mean")
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 50}')
    assert start(str(tmp_path)).info.max_model_len == 50
