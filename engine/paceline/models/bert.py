"""BERT, RoBERTa and DistilBERT: one encoder, under three sets of names."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.encoder_only import Prompts
from paceline.layers.linear import load_linear
from paceline.layers.norm import load_layer_norm
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu": F.relu}
# A checkpoint may hold the layers of any task that the encoder was trained for.
HEADS = r"^(cls|lm_head|vocab_\w+|(pre_)?classifier|qa_outputs|(\w+\.)?pooler)\."


class Names(NamedTuple):
    trunk: str
    classifier: tuple[str, str, str]  # a layer, its activation, and the last layer
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")


ROBERTA = Names("roberta", ("classifier.dense", "tanh", "classifier.out_proj"))
ENCODERS = {  # by model type
    "bert": Names("bert", ("bert.pooler.dense", "tanh", "classifier")),
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "distilbert": Names(
        "distilbert",
        ("pre_classifier", "relu", "classifier"),
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attention.out_lin",
        ("ffn.lin1", "ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
    ),
}


def first_position(config: ModelConfig) -> int:
    """RoBERTa counts from just past its padding token's id."""
    return config.pad_token_id + 1 if ENCODERS[config.model_type] is ROBERTA else 0


class BertBlock:
    def __init__(self, config: ModelConfig, source: Source, names: Names, eps: float) -> None:
        hidden, distilled = config.hidden_size, config.model_type == "distilbert"
        inner = config.hidden_dim if distilled else config.intermediate_size
        activation = config.activation if distilled else config.hidden_act
        if activation not in ACTIVATIONS:
            raise ConfigError(f"the activation {activation} is not supported in an encoder")
        self.heads, self.activation = config.num_attention_heads, ACTIVATIONS[activation]
        self.qkv = load_linear(source, hidden, dict.fromkeys(names.qkv, hidden), bias=True)
        self.output = load_linear(source, hidden, {names.output: hidden}, bias=True)
        self.up = load_linear(source, hidden, {names.mlp[0]: inner}, bias=True)
        self.down = load_linear(source, inner, {names.mlp[1]: hidden}, bias=True)
        self.attended_norm, self.result_norm = (
            load_layer_norm(source / name, hidden, eps) for name in names.norms
        )

    def __call__(self, x: Tensor, prompts: Prompts) -> Tensor:
        x = self.attended_norm(self.output(prompts.attend(self.qkv(x), self.heads), residual=x))
        return self.result_norm(self.down(self.activation(self.up(x)), residual=x))


class Bert:
    def __init__(self, config: ModelConfig, source: Source) -> None:
        if (kind := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise ConfigError(f"position_embedding_type {kind} is not supported")
        names, hidden = ENCODERS[config.model_type], config.hidden_size
        eps, self.first_position = getattr(config, "layer_norm_eps", 1e-12), first_position(config)
        trunk = source if "embeddings.word_embeddings.weight" in source else source / names.trunk
        source.checkpoint.skip_matching(HEADS)

        tables, self.token_types = trunk / "embeddings", getattr(config, "type_vocab_size", 0)
        self.words = tables.tensor("word_embeddings.weight", config.vocab_size, hidden)
        self.positions = tables.tensor("position_embeddings.weight", config.max_position_embeddings, hidden)
        if self.token_types:
            self.types = tables.tensor("token_type_embeddings.weight", self.token_types, hidden)
        self.norm = load_layer_norm(tables / "LayerNorm", hidden, eps)
        self.blocks = [
            BertBlock(config, trunk / names.layers / index, names, eps)
            for index in range(config.num_hidden_layers)
        ]

    def forward(self, prompts: Prompts) -> Tensor:
        positions = prompts.positions
        if self.first_position:  # and padding tokens, even in the text, are not counted
            counted = (prompts.ids != self.first_position - 1).long()
            before, firsts = (
                counted.cumsum(0) - counted,
                torch.arange(len(counted), device=counted.device) - positions,
            )
            positions = (before - before[firsts] + 1) * counted + (self.first_position - 1)
        x = F.embedding(prompts.ids, self.words) + F.embedding(positions, self.positions)
        x = self.norm(x + F.embedding(prompts.types, self.types) if self.token_types else x)
        for block in self.blocks:
            x = block(x, prompts)
        return x
