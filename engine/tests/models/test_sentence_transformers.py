"""Prompts and other settings of sentence-transformers, against vectors that the library itself computed.

To write the vectors again, install sentence-transformers and run this file as a script.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import BertWordPieceTokenizer

from paceline import LLM
from paceline.config import ConfigError

RECORDED = Path(__file__).with_name("sentence_transformers_vectors.json")
VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] : find query passage the cat sat on a mat dog ##s".split()  # noqa: SIM905
TEXTS = ["the cat sat on a mat", "Dogs", "s"]
PROMPTS = {"query": "find the query: ", "passage": "passage: ", "glued": "cat"}  # "cat" + "s" is one word
PROMPT_NAMES = [None, "passage", "glued", ""]  # None takes the default, and "" takes no prompt
SIZES = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
CASES = {
    "mean": {},
    "no-default": dict(default_prompt_name=None),
    "lower-case": dict(do_lower_case=True),
    "mean-without-prompt": dict(include_prompt=False),
    "cls-without-prompt": dict(pooling_mode="cls", include_prompt=False),
    "decoder-mean-without-prompt": dict(architecture="Qwen3Model", include_prompt=False),
    "decoder-last-token": dict(architecture="Qwen3Model", pooling_mode="lasttoken"),
    "truncated": dict(truncate_dim=6),
}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_transformer(folder, architecture):
    """The weights come from NumPy's legacy generator, whose values never change."""
    model_class = getattr(transformers, architecture)
    decoder = dict(num_key_value_heads=1, head_dim=16) if "Qwen" in architecture else {}
    config = model_class.config_class(
        vocab_size=len(VOCABULARY), max_position_embeddings=64, num_labels=1, **SIZES, **decoder
    )
    model = model_class(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        mean = float(parameter.ndim == 1 and name.endswith("weight"))
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(mean, 0.3, parameter.shape)
        parameter.copy_(torch.from_numpy(values))
    model.save_pretrained(folder)
    ids = {token: id for id, token in enumerate(VOCABULARY)}
    BertWordPieceTokenizer(ids, lowercase=False).save(str(folder / "tokenizer.json"))
    tokens = dict(pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]")
    inputs = ["input_ids", "attention_mask"] + ([] if decoder else ["token_type_ids"])
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", model_max_length=64, model_input_names=inputs)
    write_json(folder / "tokenizer_config.json", settings | tokens)


def write_modules(folder, *kinds):
    modules = [
        dict(
            idx=index,
            name=str(index),
            path=f"{index}_{kind}" if index else "",
            type=f"sentence_transformers.models.{kind}",
        )
        for index, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)


def write_embedder(
    folder,
    architecture="BertModel",
    pooling_mode="mean",
    include_prompt=True,
    do_lower_case=False,
    **settings,
):
    write_transformer(folder, architecture)
    write_modules(folder, "Transformer", "Pooling", "Normalize")
    pooling = dict(embedding_dimension=16, pooling_mode=pooling_mode, include_prompt=include_prompt)
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(folder / "sentence_bert_config.json", dict(max_seq_length=64, do_lower_case=do_lower_case))
    defaults = dict(prompts=PROMPTS, default_prompt_name="query")
    write_json(folder / "config_sentence_transformers.json", defaults | settings)
    return str(folder)


def write_cross_encoder(folder):
    write_transformer(folder, "BertForSequenceClassification")
    write_modules(folder, "Transformer")
    write_json(folder / "sentence_bert_config.json", dict(transformer_task="sequence-classification"))
    settings = dict(model_type="CrossEncoder", prompts=PROMPTS, default_prompt_name="query")
    write_json(folder / "config_sentence_transformers.json", settings)
    return str(folder)


def start(folder):
    return LLM(model=folder, dtype="float32", max_num_seqs=4, num_gpu_blocks_override=16)


@pytest.fixture(scope="module")
def recorded():
    return json.loads(RECORDED.read_text())


@pytest.mark.parametrize("case", CASES)
def test_embeddings_equal_the_librarys(tmp_path, recorded, case):
    llm = start(write_embedder(tmp_path, **CASES[case]))
    for name, expected in zip(PROMPT_NAMES, recorded[case], strict=True):
        outputs = llm.embed(TEXTS) if name is None else llm.embed(TEXTS, prompt_name=name)
        vectors = [output.outputs.embedding for output in outputs]
        np.testing.assert_allclose(vectors, expected, atol=1e-4, err_msg=f"prompt_name={name!r}")


def test_a_cross_encoder_puts_its_prompt_before_the_query_alone(tmp_path, recorded):
    outputs = start(write_cross_encoder(tmp_path)).score("a cat", TEXTS)
    np.testing.assert_allclose([each.outputs.score for each in outputs], recorded["cross-encoder"], atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(default_prompt_name="question"), "default_prompt_name in .* is 'question'"),
        (dict(prompts=["query: "]), r"config_sentence_transformers\.json is not valid: .*prompts"),
        (dict(truncate_dim=0), r"config_sentence_transformers\.json is not valid: .*truncate_dim"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        start(write_embedder(tmp_path, **settings))


def record():
    import sentence_transformers as library

    results = {"library version": library.__version__}
    for case, settings in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            model = library.SentenceTransformer(write_embedder(Path(folder), **settings), device="cpu")
            choices = [dict(prompt="") if name == "" else dict(prompt_name=name) for name in PROMPT_NAMES]
            results[case] = [model.encode(TEXTS, **each).astype(float).round(6).tolist() for each in choices]
    with tempfile.TemporaryDirectory() as folder:
        model = library.CrossEncoder(write_cross_encoder(Path(folder)), device="cpu")
        scores = model.predict([("a cat", text) for text in TEXTS])
        results["cross-encoder"] = scores.astype(float).round(6).tolist()
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    RECORDED.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record()
