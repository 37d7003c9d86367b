"""BERT, RoBERTa and DistilBERT: one bidirectional encoder, under three sets of tensor names."""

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
# A checkpoint may hold the head of any task that the encoder was trained for.
TASK_HEADS = r"^(cls|lm_head|vocab_\w+|(pre_)?classifier|qa_outputs|(\w+\.)?pooler)\."


class TensorNames(NamedTuple):
    """What one model type's checkpoints call each module. The defaults are BERT's."""

    prefix: str  # of the encoder, in a checkpoint that has a head
    classifier: tuple[str, str, str]  # the head's first layer, its activation, and its last layer
    layers: str = "encoder.layer"
    qkv_proj: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    o_proj: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up_proj: str = "intermediate.dense"
    down_proj: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


ROBERTA = TensorNames("roberta", classifier=("classifier.dense", "tanh", "classifier.out_proj"))
ENCODERS = {  # by model type
    "bert": TensorNames("bert", classifier=("bert.pooler.dense", "tanh", "classifier")),
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "distilbert": TensorNames(
        "distilbert",
        classifier=("pre_classifier", "relu", "classifier"),
        layers="transformer.layer",
        qkv_proj=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        o_proj="attention.out_lin",
        attention_norm="sa_layer_norm",
        up_proj="ffn.lin1",
        down_proj="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
}


def first_position(config: ModelConfig) -> int:
    """Return the position id of a prompt's first token. RoBERTa's is one past its padding token's id."""
    return config.pad_token_id + 1 if ENCODERS[config.model_type] is ROBERTA else 0


class BertBlock:
    """One post-norm encoder layer."""

    def __init__(self, config: ModelConfig, source: Source, names: TensorNames, eps: float) -> None:
        hidden, is_distilbert = config.hidden_size, config.model_type == "distilbert"
        intermediate_size = config.hidden_dim if is_distilbert else config.intermediate_size
        activation = config.activation if is_distilbert else config.hidden_act
        if activation not in ACTIVATIONS:
            raise ConfigError(f"the activation {activation} is not supported in an encoder")
        self.heads = config.num_attention_heads
        self.activation = ACTIVATIONS[activation]
        self.qkv_proj = load_linear(source, hidden, dict.fromkeys(names.qkv_proj, hidden), bias=True)
        self.o_proj = load_linear(source, hidden, {names.o_proj: hidden}, bias=True)
        self.attention_norm = load_layer_norm(source / names.attention_norm, hidden, eps)
        self.up_proj = load_linear(source, hidden, {names.up_proj: intermediate_size}, bias=True)
        self.down_proj = load_linear(source, intermediate_size, {names.down_proj: hidden}, bias=True)
        self.mlp_norm = load_layer_norm(source / names.mlp_norm, hidden, eps)

    def __call__(self, x: Tensor, prompts: Prompts) -> Tensor:
        x = self.attention_norm(self.o_proj(prompts.attend(self.qkv_proj(x), self.heads), residual=x))
        return self.mlp_norm(self.down_proj(self.activation(self.up_proj(x)), residual=x))


class Bert:
    def __init__(self, config: ModelConfig, source: Source) -> None:
        if (position_type := getattr(config, "position_embedding_type", "absolute")) != "absolute":
            raise ConfigError(f"position_embedding_type {position_type} is not supported")
        names, hidden = ENCODERS[config.model_type], config.hidden_size
        eps = getattr(config, "layer_norm_eps", 1e-12)
        encoder = source if "embeddings.word_embeddings.weight" in source else source / names.prefix
        source.checkpoint.skip_matching(TASK_HEADS)

        embeddings = encoder / "embeddings"
        self.first_position = first_position(config)
        self.token_types = getattr(config, "type_vocab_size", 0)  # how many there are
        self.words = embeddings.tensor("word_embeddings.weight", config.vocab_size, hidden)
        self.position_embeddings = embeddings.tensor(
            "position_embeddings.weight", config.max_position_embeddings, hidden
        )
        if self.token_types:
            self.type_embeddings = embeddings.tensor("token_type_embeddings.weight", self.token_types, hidden)
        self.embedding_norm = load_layer_norm(embeddings / "LayerNorm", hidden, eps)
        self.blocks = [
            BertBlock(config, encoder / names.layers / index, names, eps)
            for index in range(config.num_hidden_layers)
        ]

    def forward(self, prompts: Prompts) -> Tensor:
        """Return the last hidden state of every token."""
        positions = self._roberta_positions(prompts) if self.first_position else prompts.positions
        x = F.embedding(prompts.ids, self.words) + F.embedding(positions, self.position_embeddings)
        if self.token_types:
            x += F.embedding(prompts.types, self.type_embeddings)
        x = self.embedding_norm(x)
        for block in self.blocks:
            x = block(x, prompts)
        return x

    def _roberta_positions(self, prompts: Prompts) -> Tensor:
        """RoBERTa does not count padding tokens, even inside the text. Their position is the padding id."""
        padding_id = self.first_position - 1
        is_counted = (prompts.ids != padding_id).long()
        counted_before = is_counted.cumsum(0) - is_counted  # in the whole batch
        prompt_starts = torch.arange(len(is_counted), device=is_counted.device) - prompts.positions
        return (counted_before - counted_before[prompt_starts] + 1) * is_counted + padding_id
