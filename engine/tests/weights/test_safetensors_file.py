"""Our reader of safetensors files, against the library's."""

import json
import sys

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from paceline.config import ConfigError
from paceline.weights.safetensors_file import DTYPES, map_safetensors, stream_safetensors
from paceline.weights.streamed import LocalFile

READERS = [map_safetensors, lambda path: stream_safetensors(LocalFile(path))]


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


def write_raw(path, data, **entries):
    """Write a header that the library would not. An entry is a dtype, a shape and two offsets."""
    keys = "dtype", "shape", "data_offsets"
    header = json.dumps({name: dict(zip(keys, entry, strict=True)) for name, entry in entries.items()})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + data)
    return path


@pytest.mark.parametrize("read", READERS)
def test_every_dtype_and_shape_is_read_as_the_library_reads_it(read, tmp_path):
    data = torch.randint(2, (3, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {name: data.clone().view(dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4), "also empty": torch.zeros(2, 0)}
    save_file(tensors, tmp_path / "file", metadata={"format": "pt"})
    ours, theirs = read(tmp_path / "file"), load_file(tmp_path / "file")
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        found = ours[name]()
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert as_bytes(found) == as_bytes(expected)


@pytest.mark.parametrize("read", READERS)
def test_tensors_may_be_unaligned_and_listed_in_any_order(read, tmp_path):
    data = b"\x07" + torch.tensor([1.5, -2.0]).numpy().tobytes()
    tensors = read(write_raw(tmp_path / "file", data, b=("F32", [2], [1, 9]), a=("U8", [1], [0, 1])))
    assert [(name, tensor().tolist()) for name, tensor in tensors.items()] == [("a", [7]), ("b", [1.5, -2])]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (("U8", [4], [0, 4]), "the offsets of b"),
        (("U8", [3], [5, 8]), "the offsets of b"),
        (("F32", [4], [4, 8]), "the offsets of b"),
        (("U8", [-2, -2], [4, 8]), "the offsets of b"),
        (("U8", [5], [4, 9]), "it is truncated"),
        (("U8", [3], [4, 7]), "goes on after its last tensor"),
        (("U8", "4", [4, 8]), "damaged .Expected `array`"),
        (("F128", [4], [4, 8]), "b has the dtype F128"),
    ],
)
def test_a_header_that_the_library_refuses_is_refused(read, second, cause, tmp_path):
    path = write_raw(tmp_path / "file", bytes(8), a=("U8", [4], [0, 4]), b=second)
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
    with pytest.raises(ConfigError, match=f"cannot read {path}: .*{cause}"):
        read(path)


def test_a_mapped_tensor_outlives_its_reader_and_never_changes_the_file(tmp_path):
    save_file({"a": torch.ones(4)}, tmp_path / "file")
    with torch.device("meta"):  # as while a model is built
        tensor = map_safetensors(tmp_path / "file")["a"]()
    assert tensor.add_(1).tolist() == [2] * 4
    assert load_file(tmp_path / "file")["a"].tolist() == [1] * 4


def test_mapping_a_file_again_and_again_leaks_nothing(tmp_path):
    save_file({str(index): torch.ones(300) for index in range(100)}, tmp_path / "file")

    def blocks_after(num_updates):
        for _ in range(num_updates):
            for tensor in map_safetensors(tmp_path / "file").values():
                tensor()
        return sys.getallocatedblocks()

    settled = blocks_after(30)
    assert blocks_after(30) - settled < 1500  # half a block for each tensor; safetensors 0.8 loses two
