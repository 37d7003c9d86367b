from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
STARTS_SERVERS = ROOT / "notebooks/trace_to_decision.ipynb"


@pytest.mark.slow
@pytest.mark.parametrize(
    "notebook", sorted({*ROOT.glob("notebooks/*.ipynb")} - {STARTS_SERVERS}), ids=lambda path: path.stem
)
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


@pytest.mark.slow
@pytest.mark.nightly
def test_a_notebook_goes_from_a_trace_to_a_decision_and_shows_its_progress():
    import nbformat
    from nbclient import NotebookClient

    updates = []

    class Watcher(NotebookClient):
        def process_message(self, message, cell, cell_index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"].get("text/html", ""))
            return super().process_message(message, cell, cell_index)

    book = nbformat.read(STARTS_SERVERS, as_version=4)
    Watcher(book, timeout=600, resources={"metadata": {"path": STARTS_SERVERS.parent}}).execute()
    shown = [output.get("data", {}) for cell in book.cells for output in cell.get("outputs", [])]
    assert any("enable_prefix_caching=true" in each.get("text/html", "") for each in shown)
    assert any("image/png" in each for each in shown) and any("passes: 8 of 8" in each for each in updates)
    decision = book.cells[-1].outputs[0].text
    assert "paceline serve" in decision and "--no-enable-prefix-caching" not in decision
