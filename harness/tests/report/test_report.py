import csv
import shutil
import subprocess
import sys

import pytest
from answering_server import invoke
from made_runs import MadeRun

import paceline_bench
from paceline_bench import plots
from paceline_bench.errors import BadInput
from paceline_bench.report import circumstances, findings, write_reports
from paceline_bench.report.colours import COLOURS
from paceline_bench.report.markdown import report_markdown
from paceline_bench.table import Table

NAME = '=a|<b>$x^$ *c* @d [e](f) "g"'
REPLY = "</pre><script>document.title = 'ran'</script>"
SLOW = (0.04, 0.0402, 0.0398)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = MadeRun(tmp_path_factory.mktemp("run"), command="bench run '```.json'")
    for at_once in (1, 4):
        case = f"chat/concurrency={at_once}"
        made.timed("quick", case, at_once=at_once).timed(
            NAME, case, SLOW, at_once=at_once, notes=["Sent as text."]
        )
        made.timed("wrong", case, (0.001,) * 3, at_once=at_once).timed("broken", case, (0.002,) * 3, failed=2)
    made.scored("quick", [1] * 30 + [0] * 10).scored(NAME, [1] * 18 + [0] * 21 + [1], REPLY).failed_fidelity(
        "wrong"
    )
    assert invoke("report", made.write(), "--csv").exit_code == 0
    return made.folder


@pytest.fixture(scope="module")
def run(folder):
    return paceline_bench.load(folder)


def test_neither_an_invalid_row_nor_a_wrong_engine_wins(run):
    assert set(zip(run.ratios.engine, run.ratios.against, run.ratios.verdict, strict=True)) == {
        ("quick", NAME, "faster")
    }
    assert run.ratios.ratio.tolist() == pytest.approx([2, 2])
    assert (run.ratios.low < 2).all() and (run.ratios.high > 2).all()
    said = findings.engine_summaries(run)
    assert said["quick"].startswith(
        f"Fastest in 2 of 2 comparisons. 2.00× the speed of {NAME}. Accuracy (quiz): 75.0%"
    )
    assert "Failed the fidelity test" in said["wrong"] and "2 of 2 rows invalid" in said["broken"]
    assert "Sent as text" in findings.ratios_table(run).lines[0][-1]


def test_discordant_pairs_are_counted_each_way(run):
    assert findings.discordant_pairs_table(run).lines == [
        ["quiz", "quick", NAME, "12", "1", "40", "0.0034", "quick is more accurate"]
    ]


def test_an_engine_that_was_started_twice_shows_both_starts(tmp_path):
    run = paceline_bench.load(MadeRun(tmp_path).timed("a", "x").timed("a", "y").write())
    for number, row in enumerate(run.summary.rows):
        row.server.log, row.server.command = f"a.{number}.log", ["serve", row.case]
    assert [line[-1] for line in circumstances.servers_table(run).lines] == ["serve x", "serve y"]


def test_one_repeat_cannot_tell(tmp_path):
    run = paceline_bench.load(MadeRun(tmp_path, repeats=1).timed("a").timed("b", tpots=SLOW).write())
    assert (
        run.ratios.verdict.tolist() == ["cannot tell"] and "untested" in findings.engine_summaries(run)["a"]
    )


def test_frames_are_tidy_and_agree_with_the_summary(run):
    assert len(run.rows) == 11 and len(run.requests) == 8 * 3 * 8 and len(run.samples) == 80
    by_row, rows = run.requests.groupby("id"), run.rows.set_index("id").query("type == 'serving'")
    assert by_row.tpot_ms.median().to_dict() == pytest.approx(rows.median_tpot_ms.to_dict())
    assert by_row.max_itl_ms.max().to_dict() == pytest.approx(rows.max_itl_ms.to_dict())
    assert by_row.ttft_ms.count().to_dict() == rows.completed.to_dict()


def test_plots_show_the_rows_values_and_keep_each_engines_colour(run):
    figure = plots.latency_against_rate(run, metric="median_tpot_ms")
    drawn = {line.get_color(): line.get_ydata().round(3).tolist() for line in figure.axes[0].lines}
    assert drawn == {COLOURS[0]: [20, 20], COLOURS[1]: [40, 40]}
    assert plots.frontier(run).axes[0].lines[-1].get_xydata().tolist() == [
        pytest.approx([50, 4 * 11 / 0.3], rel=1e-3)
    ]
    assert [line.get_color() for line in plots.latency_distribution(run).axes[0].lines] == COLOURS[:2]
    assert [bar.get_width() for bar in plots.speedups(run, against="quick").axes[0].patches] == pytest.approx(
        [0.5] * 2
    )
    assert plots.speedups(run).as_bytes("png").startswith(b"\x89PNG")
    with pytest.raises(
        BadInput, match="no case 'chat' has recorded requests; these do: 'chat/concurrency=1'"
    ):
        plots.timeline(run, "chat")


def test_names_and_replies_stay_text(folder):
    from markdown_it import MarkdownIt  # rich's parser

    tokens = MarkdownIt().enable("table").parse((folder / "report.md").read_text())
    parts = [child for token in tokens for child in token.children or []]
    assert {part.type for part in parts} == {"text", "strong_open", "strong_close"}
    assert NAME in [part.content.replace("\u200b", "") for part in parts]
    assert tokens[-2].content == "bench run '```.json'\n"
    page = (folder / "report.html").read_text()
    assert "<script>document" not in page and "<b>$" not in page and "&lt;script&gt;" in page
    with (folder / "csv" / "samples.csv").open(encoding="utf-8-sig") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["engine"], last["reply"]) == (f"'{NAME}", REPLY)


@pytest.mark.slow
def test_markdown_fits_a_comment_however_many_rows(tmp_path):
    made = MadeRun(tmp_path, repeats=1)
    for number in range(30):
        made.timed("a" * 150, f"{number}{'t' * 300}", count=1, notes=[f"{number} " * 200]).timed(
            "b", f"{number}{'t' * 300}"
        )
    text = report_markdown(paceline_bench.load(made.write()))
    assert len(text) < 65_536 and " more." in text


def test_markdown_fits_a_comment_however_long_the_names(tmp_path):
    made = MadeRun(tmp_path, repeats=1, name="@" * 70_000, command="`" * 70_000)
    for number in range(14):
        made.timed(f"{number}{'@' * 500}", "@" * 500, count=1, notes=["@" * 500])
    assert len(report_markdown(paceline_bench.load(made.write()))) < 65_536


@pytest.mark.slow
def test_plots_past_their_limits_say_what_they_leave_out(tmp_path):
    made = MadeRun(tmp_path, repeats=1)
    for number in range(21):
        made.timed("a", str(number), count=121, output=2).timed("b", str(number), count=1, output=2)
    run = paceline_bench.load(made.write())
    assert plots.speedups(run).get_suptitle() == "Speed over b (20 of 21)"
    assert plots.timeline(run).axes[0].get_title("left") == "a, 1 request in 2"
    assert "<option>13 to 21 of 21</option>" in write_reports(run.folder).read_text()


@pytest.mark.parametrize(
    ("draw", "said"),
    [
        (lambda run: plots.speedups(run, engines=["quik", "wrong"]), "did you mean 'quick'"),
        (lambda run: plots.latency_distribution(run, metrics=["sent"]), "no latency 'sent'"),
        (lambda run: plots.timeline(run, repeat=3), "needs repeat 3"),
    ],
)
def test_a_plot_refuses_what_the_run_does_not_have(run, draw, said):
    with pytest.raises(ValueError, match=said):
        draw(run)


def test_a_summary_is_mended_from_its_records_but_not_lost_with_them(tmp_path):
    summary = MadeRun(tmp_path).scored("a", [1, 0]).write() / "summary.json"
    whole = summary.read_bytes()
    summary.write_bytes(whole[:100])
    assert invoke("report", tmp_path).exit_code == 0 and summary.read_bytes() == whole
    shutil.rmtree(tmp_path / "records")
    with pytest.raises(BadInput, match="lacks passes of a/quiz"):
        invoke("report", tmp_path)
    with pytest.raises(BadInput, match="lacks passes of a/quiz"):
        len(paceline_bench.load(tmp_path).requests)
    assert summary.read_bytes() == whole


def test_a_run_in_which_nothing_worked_still_reports(tmp_path):
    made = MadeRun(tmp_path)
    made.cell("a", "chat", "serving", headline=["output_throughput"])
    assert "1 of 1 rows are invalid" in write_reports(made.write()).read_text()
    assert invoke("report", tmp_path, "--csv", "--plots", "svg").exit_code == 0


def test_a_narrow_terminal_cuts_no_figure(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "20")
    Table("t", ["name", *"abcdef"], [["[bold]x \x1b[2J" + " word" * 30, *["1,234,567"] * 6]]).print()
    said = capsys.readouterr().out
    assert (said.count("1,234,567"), said.count("word")) == (6, 30)
    assert "[bold]x" in said and "\x1b[2J" not in said


@pytest.mark.slow
@pytest.mark.nightly
def test_100_000_requests_report_within_a_minute_of_cpu_and_2_gb(tmp_path):
    made = MadeRun(tmp_path, repeats=1)
    for engine in "ab":
        made.timed(engine, count=50_000, output=128, at_once=256, jitter=0.2)
    # A child inherits its parent's peak memory, so a small process stands between it and pytest.
    watch = "import os, resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    watch += "print(sum(os.times()[2:4]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    report = [sys.executable, "-m", "paceline_bench", "report", made.write(), "--csv"]
    seconds, peak = map(float, subprocess.check_output([sys.executable, "-c", watch, *report]).split()[-2:])
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"{seconds:.1f} s of CPU, {peak / 1e6:.0f} MB")
    assert seconds < 60 and 1e8 < peak < 2e9
    assert (tmp_path / "report.html").stat().st_size < 6e6  # 4.7 MB are plotly.js.


def test_a_trace_at_two_speeds_is_two_loads_of_one_workload(tmp_path):
    tests = [{"name": f"x{n}", "workload": {"dataset": "azure", "speedup": n}} for n in (1, 2)]
    folder = MadeRun(tmp_path, suite={"tests": tests}).timed("a", "x1").timed("a", "x2", at_once=2).write()
    (line,) = plots.latency_against_rate(paceline_bench.load(folder)).axes[0].lines
    assert line.get_xdata() == pytest.approx([1 / 0.3, 2 / 0.3], rel=0.01)
