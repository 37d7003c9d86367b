"""ci/docs writes the published figures from stored runs."""

import pytest
from made_runs import MadeRun

from ci.docs.blocks import PageError, regenerate
from ci.docs.generators import GENERATORS
from ci.docs.pages import all_pages


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    made = MadeRun(tmp_path_factory.mktemp("results") / "made", commit="0123456789ab")
    made.timed("ours", tpots=[0.02, 0.0201, 0.0199], ttft=0.3)
    made.timed("slow", tpots=[0.08] * 3, ttft=0.4)
    made.timed("quick", tpots=[0.04, 0.0402, 0.0398], ttft=0.2)
    made.timed("broken", tpots=[0.001] * 3, failed=1)
    made.timed("shorter", tpots=[0.01] * 3, output=3)
    return made.write()


def generated(folder, block):
    page = folder / "page.md"
    page.write_text(f"# Title\n\n{block}<!-- end -->\n")
    return regenerate(page, GENERATORS)[page]


@pytest.mark.slow
def test_no_page_is_stale():
    stale = [path.name for page in all_pages() for path in regenerate(page, GENERATORS)]
    assert stale == [], "run: python -m ci.docs"


def test_the_ratio_is_over_the_fastest_valid_peer_and_has_its_interval(run, tmp_path):
    text = generated(tmp_path, f"<!-- speed {{run: {run}, engines: [ours, slow, quick, broken]}} -->")
    assert "| chat | Median TPOT (ms) | 20.0 | 80.0 | 40.0 | invalid | 2.00× (1.98–2.02) |" in text
    assert "commit 0123456, 3 repeats." in text


def test_a_loss_is_bold_and_is_among_the_losses(run, tmp_path):
    keys = f"run: {run}, engines: [ours, slow, quick]"
    assert "**0.67×**" in generated(tmp_path, f"<!-- speed {{{keys}, tests: [chat median_ttft_ms]}} -->")
    losses = generated(tmp_path, f"<!-- losses {{{keys}}} -->")
    assert "| Median TTFT (ms) | 300 | 400 | 200 |" in losses and "TPOT" not in losses
    assert "No peer is ahead" in generated(tmp_path, f"<!-- losses {{{keys}, margin: 0.6}} -->")


def test_a_sweep_marks_the_load_at_which_the_figure_falls(tmp_path):
    cases = r"h100-sweep .*gpt-oss-20b,batch_size=(192|256|320|384)"
    text = generated(tmp_path, f"<!-- sweep {{heading: Requests, columns: {{MoE: '{cases}'}}}} -->")
    assert "| 192 | 18,163 |\n| 256 | 21,719 |\n| 320 | **20,065** |\n| 384 | 22,515 |" in text


def test_an_edited_figure_is_put_right_and_quoted_blocks_are_left(run, tmp_path):
    quoted = "`<!-- value x -->` and\n```\n<!-- speed -->\n```\n"
    text = generated(tmp_path, f"{quoted}It takes <!-- value {run} ours/chat -->19.0")
    assert text.endswith(f"{quoted}It takes <!-- value {run} ours/chat -->20.0<!-- end -->\n")


def test_a_chart_is_drawn_again_only_when_its_bars_change(run, tmp_path):
    page, chart = tmp_path / "page.md", tmp_path / "speed.svg"
    page.write_text(f"<!-- chart {{file: speed.svg, run: {run}, engines: [ours, quick]}} --><!-- end -->")
    for path, text in regenerate(page, GENERATORS).items():
        path.write_text(text)
    assert "2.00× quick" in chart.read_text()
    assert regenerate(page, GENERATORS) == {}
    page.write_text(page.read_text().replace("quick]", "slow]"))
    assert "4.00× slow" in regenerate(page, GENERATORS)[chart]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("<!-- sped {run: RUN} -->", "no kind of block"),
        ("<!-- speed {run: RUN, engines: [ours, shorter]} -->", "not like for like"),
        ("<!-- speed {run: RUN, engines: [broken, slow]} -->", "cannot be published"),
        ("<!-- speed {run: RUN, engines: [ours, quik]} -->", "no engine 'quik'"),
        ("<!-- speed {run: RUN, tests: [chat median_tpot]} -->", "no figure 'median_tpot'"),
        ("<!-- speed {run: RUN, test: [chat]} -->", "Extra inputs"),
        ("<!-- speed {run: RUN} -->\ntext\n<!-- speed {run: RUN} -->", "has no <!-- end -->"),
    ],
)
def test_a_bad_block_is_refused_with_its_line(run, tmp_path, block, message):
    with pytest.raises(PageError, match=f"(?s)page.md:3: .*{message}"):
        generated(tmp_path, block.replace("RUN", str(run)))
