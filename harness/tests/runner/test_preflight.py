"""Faults that are found before any server starts."""

from pathlib import Path

import pytest
from answering_server import write_tokenizer

from paceline_bench.errors import BadInput


def test_a_bad_data_file_is_found_before_anything_starts(wire, run_rows, tmp_path):
    server = wire()
    with pytest.raises(BadInput, match=r"test later: .*no\.csv: No such file"):
        run_rows({"a": server}, {}, {"name": "later", "workload": {"dataset": "file", "path": "no.csv"}})
    assert not server.timed and not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json"])
def test_a_damaged_file_of_a_model_is_named(wire, run_rows, tmp_path, name):
    model = write_tokenizer(tmp_path / "model")
    Path(model, name).write_text("{")
    with pytest.raises(BadInput, match=f"{name} is not"):
        run_rows({"a": wire()}, model=model)
