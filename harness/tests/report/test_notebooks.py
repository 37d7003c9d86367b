from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_on_the_example_and_on_each_releases_run(notebook):
    import nbformat
    from nbclient import NotebookClient

    book = nbformat.read(notebook, as_version=4)
    # One kernel for all: first as committed, then once for each other folder.
    code = [cell.source for cell in book.cells if cell.cell_type == "code"]
    for folder in ROOT.glob("harness/tests/releases/*/run"):
        book.cells += map(nbformat.v4.new_code_cell, [f"os.environ['BENCH_RUN'] = {str(folder)!r}", *code])
    NotebookClient(book, timeout=300, resources={"metadata": {"path": notebook.parent}}).execute()
    shown = [
        kind for cell in book.cells for output in cell.get("outputs", []) for kind in output.get("data", {})
    ]
    assert "image/png" in shown and "text/html" in shown
