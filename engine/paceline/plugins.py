"""All that a plugin may import: for a model (docs/models.md), or a weight format (docs/quantization.md)."""

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.embedding import Vocabulary
from paceline.layers.linear import load_linear
from paceline.layers.mlp import load_mlp
from paceline.layers.rope import cos_sin_table
from paceline.models.interfaces import Model
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.quantization.base import Format
from paceline.weights.source import Source
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Quantized

__all__ = [
    "Attention",
    "Batch",
    "CacheSpec",
    "ConfigError",
    "Format",
    "Llama",
    "LlamaBlock",
    "Model",
    "Norm",
    "Quantized",
    "Source",
    "Vocabulary",
    "cos_sin_table",
    "load_linear",
    "load_mlp",
]
