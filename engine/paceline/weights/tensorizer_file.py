"""Reads the `.tensors` files of CoreWeave's tensorizer, as it writes them for transformers' models or vLLM's.

The library reads the file's index. The tensors are then streamed like any others, so a rank reads its share.
"""

import io
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from paceline.config import ConfigError
from paceline.weights.streamed import RangedFile, StreamedTensor, read_bytes

TENSORS_FILE = "model.tensors"
VLLM_MARKER = ".vllm_tensorized_marker"
# The endings of buffers that a serialised module has and a checkpoint has not.
COMPUTED_BUFFERS = (
    "inv_freq",
    "cos_sin_cache",
    "embed_scale",
    "_k_scale",
    "_v_scale",
    "_q_scale",
    "_prob_scale",
)
STORED_FUSED = ("phi3",)  # the model types whose checkpoints fuse what vLLM does


def stream_tensorizer(file: RangedFile, config: dict[str, Any]) -> dict[str, StreamedTensor]:
    """`config` is the model's config.json."""
    try:
        from tensorizer import TensorDeserializer
    except ImportError:
        raise ConfigError(
            "load_format tensorizer needs an extra: pip install 'paceline[tensorizer]'"
        ) from None
    try:
        with TensorDeserializer(
            io.BufferedReader(_Stream(file), 1 << 16), device="cpu", lazy_load=True
        ) as reader:
            entries = {str(path.normalize_()): entry for path, entry in reader._metadata.items()}
    except ConfigError:
        raise
    except Exception as error:  # the library has no base class for its errors
        raise ConfigError(f"cannot read {file.name}: {error}") from None
    tensors = {}
    for name, entry in entries.items():
        if name != VLLM_MARKER and not name.endswith(COMPUTED_BUFFERS):
            tensors[name] = StreamedTensor(file, entry.data_offset, tuple(entry.shape), _dtype(entry.dtype))
            if tensors[name].nbytes != entry.data_length:
                raise ConfigError(f"cannot read {file.name}: it has no values for {name}")
    return _from_vllm_layout(tensors, config) if VLLM_MARKER in entries else tensors


def _dtype(stored: str) -> torch.dtype:
    """The index has NumPy's type. Where NumPy lacks one, such as bfloat16, PyTorch's name follows a NUL."""
    numpy_name, _, torch_name = stored.partition("\0")
    return getattr(torch, torch_name.removeprefix("torch.") or np.dtype(numpy_name).name)


def _from_vllm_layout(
    tensors: dict[str, StreamedTensor], config: dict[str, Any]
) -> dict[str, StreamedTensor]:
    """Split the projections that vLLM's dense decoders fuse, and drop the rows that pad their vocabulary."""
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    fused = {  # each part's share of the rows
        "qkv_proj": {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads},
        "gate_up_proj": {"gate_proj": 1, "up_proj": 1},
    }
    result = {}
    for name, tensor in tensors.items():
        module = name.split(".")[-2]
        if module in fused and config["model_type"] not in STORED_FUSED:
            unit = tensor.shape[0] // sum(fused[module].values())
            edges = pairwise(accumulate(fused[module].values(), initial=0))
            for part, (start, stop) in zip(fused[module], edges, strict=True):
                result[name.replace(module, part)] = tensor.rows(start * unit, stop * unit)
        elif module in ("embed_tokens", "lm_head"):
            result[name] = tensor.rows(0, min(config["vocab_size"], tensor.shape[0]))
        else:
            result[name] = tensor
    return result


class _Stream(io.RawIOBase):
    """A file object over a `RangedFile`."""

    def __init__(self, file: RangedFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = read_bytes(self._file, self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
