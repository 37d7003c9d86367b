"""The pages' charts as data, and the pages in a real browser with no network."""

import html
import json
import re
import shutil

import pytest
from goal_runs import CHAT, QUIZ, FormulaRun, goal_suite
from made_runs import MadeRun

import paceline_bench
from paceline_bench.report import write_reports
from paceline_bench.report.charts.over_time import over_time_section
from paceline_bench.report.charts.rows import RowStyles
from paceline_bench.report.charts.sweeps import sweep_sections
from paceline_bench.report.findings import timings_table
from paceline_bench.results.records import Timeline, read_records, write_record
from paceline_bench.runner.terminal import print_rows

SWEEP = {"max_num_seqs": [2, 4, 8, 16], "max_num_batched_tokens": [512, 2048]}
WINNER = "beta[max_num_seqs=8,max_num_batched_tokens=2048]"
MARKUP = '<a href="x">%{x}</a><b>&lt;</script><img src=x onerror="document.title=1">'
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


def speed(cell):
    """gamma is the fastest, and always late. So is every engine with 16 sequences."""
    engine, seqs = cell.engine.partition("[")[0], cell.swept["max_num_seqs"]
    tpot = {"alpha": 0.03, "beta": 0.02, "gamma": 0.002}[engine] * (
        512 / cell.swept["max_num_batched_tokens"]
    ) ** 0.1
    return {"count": 16, "at_once": seqs, "tpot": tpot, "ttft": 0.25 if engine == "gamma" else 0.015 * seqs}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    suite = goal_suite(dict.fromkeys(("alpha", "beta", "gamma"), SWEEP), CHAT, QUIZ, repeats=2)
    FormulaRun(folder := tmp_path_factory.mktemp("sweep"), suite, speed, lambda cell: 0.8).run()
    write_reports(folder)
    return paceline_bench.load(folder)


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A run in which every name that a user chooses is markup."""
    sweeps = {MARKUP: {MARKUP: [MARKUP, 1], "y": [1, 2]}, "plain": {MARKUP: [MARKUP, 1]}}
    tests = (CHAT | {"name": MARKUP}, QUIZ)
    suite = goal_suite(sweeps, *tests, name=MARKUP, description=MARKUP, model=MARKUP, repeats=1)
    folder = tmp_path_factory.mktemp("markup")
    FormulaRun(folder, suite, lambda cell: {"tpot": 0.02 / cell.swept.get("y", 1)}, lambda cell: 0.8).run()
    return write_reports(folder)


@pytest.fixture(scope="module")
def open_page():
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):

        def opened(path, width, height=800):
            page = browser.new_page(viewport={"width": width, "height": height}, offline=True)
            fetched, errors = [], []
            page.on("request", lambda request: fetched.append(request.url))
            page.on("pageerror", errors.append)
            page.on("console", lambda message: errors.append(message.text))
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-drawn]", timeout=120_000)
            assert fetched == [path.as_uri()] and not errors
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield opened


def figures_in(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def test_every_figure_is_valid_plotly(sweep):
    from plotly.graph_objects import Figure

    figures = figures_in((sweep.folder / "report.html").read_text())
    kinds = {json.dumps([list(figure["layout"]), list(figure["data"][0])]): figure for figure in figures}
    assert len(kinds) >= 5 and all(Figure(figure).data for figure in kinds.values())


def test_the_first_chart_has_every_row_the_slo_and_the_winner(sweep):
    figure = figures_in((sweep.folder / "report.html").read_text())[0]
    drawn = {
        (x, y): (symbol, colour == "white")
        for trace in figure["data"]
        if "marker" in trace
        for x, y, symbol, colour in zip(
            trace["x"], trace["y"], *map(trace["marker"].get, ("symbol", "color")), strict=True
        )
    }
    expected = {
        (float(f"{row.output_throughput:.5g}"), float(f"{row.p95_ttft_ms:.5g}")): (
            "star" if row.engine == WINNER else "circle",
            row.p95_ttft_ms > 200,
        )
        for row in sweep.rows.query("type == 'serving'").itertuples()
    }
    assert drawn == expected and len(drawn) == 24
    assert figure["layout"]["shapes"][0]["y0"] == 200


def test_a_sweep_is_a_heat_map_of_what_varies_or_else_a_curve(sweep, tmp_path):
    (section,) = sweep_sections(sweep, RowStyles(sweep.summary))
    _, beta, _ = section.views["Output rate (tokens/s)"]
    assert beta.layout["xaxis"]["ticktext"] == ["2", "4", "8", "16"]
    assert beta.layout["yaxis"]["ticktext"] == ["512", "2048"]
    best = sweep.summary.recommendations[0].value
    assert beta.traces[0]["z"][1][2:] == [best, None] and "★" in beta.traces[0]["text"][1][2]

    made = MadeRun(tmp_path)
    for at_once in (4, 1, 2):
        made.timed("a", f"chat/concurrency={at_once}", (0.01 * at_once,) * 3, at_once=at_once)
    run = paceline_bench.load(made.write())
    (curve,) = sweep_sections(run, RowStyles(run.summary))[0].views["Median TPOT (ms)"]
    assert (curve.layout["xaxis"]["title"]["text"], curve.traces[0]["y"]) == ("concurrency", [10, 20, 40])


@pytest.mark.slow
def test_without_plotly_the_page_keeps_its_answer_and_tables(sweep, monkeypatch, tmp_path):
    monkeypatch.setattr("paceline_bench.report.page.find_spec", lambda name: None)
    page = write_reports(shutil.copytree(sweep.folder, tmp_path / "copy")).read_text()
    assert "Deploy beta" in page and "plotly was not installed" in page and "<figure" not in page


def test_the_markdown_and_a_notebook_open_with_the_answer(sweep, marked_up):
    said = "Deploy beta (max_num_seqs=8, max_num_batched_tokens=2048)"
    assert said in (sweep.folder / "report.md").read_text()[:200] and said in sweep._repr_html_()
    shown = paceline_bench.load(marked_up.parent)._repr_html_()
    assert "<img" not in shown and MARKUP in html.unescape(shown)


@pytest.mark.parametrize("name", ["engine", "e" * 190], ids=["short", "long"])
def test_the_terminal_table_fits_100_columns_and_cuts_no_figure(sweep, capsys, name):
    rows = [row.model_copy(update={"engine": name + row.engine}) for row in sweep.summary.rows]
    print_rows(rows)
    said = capsys.readouterr().out
    assert max(map(len, said.splitlines())) <= 100 and "max_num_batched_tokens" in said
    assert all(f" {row.metrics['output_throughput']:,.0f} " in said for row in rows[4:8])


@pytest.mark.slow
@pytest.mark.nightly
@needs_chromium
def test_the_first_screen_has_the_winner_and_the_reason_and_the_controls_work(sweep, open_page):
    for width, height in ((390, 844), (1280, 720)):
        page = open_page(sweep.folder / "report.html", width, height)
        for words in ("Deploy beta", "12 of the 24 settings", "all 8 settings missed the SLO on TTFT"):
            box = page.get_by_text(words).first.bounding_box()
            assert box["y"] + box["height"] < height, (words, width)

    star = page.locator(".answer .point").last.bounding_box()
    page.mouse.move(star["x"] + star["width"] / 2, star["y"] + star["height"] / 2)
    assert "Outcome: best" in page.locator(".answer .hovertext").text_content()

    table = page.locator("section", has_text="Every setting of chat")
    engines, rates = (table.locator(f"tbody tr:visible td:nth-child({n})") for n in (1, 3))
    table.get_by_text("Output rate (tokens/s)").click()
    figures = [float(text.replace(",", "")) for text in rates.all_inner_texts()]
    assert figures == sorted(figures, reverse=True) and len(figures) == 24
    page.get_by_label("gamma").uncheck()
    page.get_by_label("Filter the tables").fill("seqs=16, MISSES")
    assert sorted(engines.all_inner_texts()) == ["alpha", "alpha", "beta", "beta"]
    page.locator(".answer .point").nth(16).wait_for(state="detached")

    section = page.locator("section", has_text="The sweep of chat")
    section.locator("select").select_option("Median TTFT (ms)")
    section.locator(".charts:visible .main-svg").first.wait_for()
    assert section.locator("figcaption:visible").first.inner_text() == "alpha: Median TTFT (ms)"


@pytest.mark.slow
@needs_chromium
def test_users_text_stays_text_in_a_browser(marked_up, open_page):
    page = open_page(marked_up, 360)
    assert page.title() == MARKUP and MARKUP in page.locator(".answer h2").inner_text()
    assert page.locator("img, a[href=x], svg a").count() == 0
    drawn = "".join(page.locator("svg text").all_text_contents())
    assert MARKUP.replace(" ", "") in drawn.replace(" ", "")


def test_the_servers_queue_is_drawn_beside_the_clients_latencies_and_no_spike_is_lost(tmp_path):
    folder = MadeRun(tmp_path, repeats=1).timed("a", count=1000, output=2).write()
    (record,) = read_records(folder)
    record.requests.first[777] = record.requests.sent[777] + 0.11
    record.info.timeline = Timeline(
        time_s=[0, 1], running=[None, None], waiting=[0, 7], kv_cache_usage=[0.1, 0.95]
    )
    write_record(folder, record)
    run = paceline_bench.load(folder)
    (chart,) = over_time_section(run, RowStyles(run.summary)).views["a/chat"]
    ttft, _, in_flight, waiting, cache = chart.traces
    assert (len(ttft["y"]), max(ttft["y"]), max(in_flight["y"])) == (300, 110, 1)
    assert (waiting["y"], waiting["yaxis"], cache["y"]) == ([0, 7], in_flight["yaxis"], [10, 95])


def test_a_steady_windows_partial_replies_do_not_lengthen_the_mean_reply(tmp_path):
    run = paceline_bench.load(MadeRun(tmp_path).timed("a", prompt=100, output=11).write())
    run.summary.rows[0].metrics["completed"] -= 12
    assert "100 / 11" in timings_table(run).lines[0]
