"""Suite files, ours and vLLM's, and the commands that read and convert them."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from answering_server import invoke, write_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_bench.errors import BadInput
from paceline_bench.results.records import record_path
from paceline_bench.results.rows import read_summary
from paceline_bench.results.summary import write_summary
from paceline_bench.runner.run import exit_status, run_suite
from paceline_bench.suite.cells import by_launch, expand
from paceline_bench.suite.secrets import find_secrets, without_secrets
from paceline_bench.suite_reader import Choices, read_suite
from paceline_bench.vllm_compat.result_files import export, read_results

ROOT = Path(__file__).parents[3]
PACELINE = {"p": {"kind": "paceline"}}


@pytest.mark.parametrize(
    ("engines", "test", "message"),
    [
        (PACELINE, {"concurency": 2}, "tests[0].concurency: unknown key; did you mean 'concurrency'?"),
        (
            PACELINE,
            {"workload": {"Input-Len": 2}},
            "workload.Input-Len: unknown key; did you mean 'input_len'?",
        ),
        (PACELINE, {"workload": {"input_len": {"max": 9, "lognorm": 1}}}, "did you mean 'lognormal'?"),
        (PACELINE, {"type": "servng"}, "did you mean 'serving'?"),
        (PACELINE, {"qps": [2, 0]}, "tests[0].qps[1]: should be greater than 0"),
        (PACELINE, {"qps": "fast"}, "tests[0].qps: should be"),
        (PACELINE, {"type": "capacity"}, "tests[0].slo: is required"),
        (PACELINE, {"type": "capacity", "slo": {}}, "needs a limit"),
        (PACELINE, {"workload": {"dataset": "sharegpt"}}, "dataset sharegpt needs path"),
        (PACELINE, {"workload": {"turns": 2}}, "dataset random takes no turns"),
        (PACELINE, {"workload": {"num_prompts": 1_000_001}}, "less than or equal to 1000000"),
        (PACELINE, {"headline": ["output_thruput"]}, "did you mean 'output_throughput'?"),
        (PACELINE, {"headline": ["p99.9_ttft_ms"]}, "needs 99.9 among the suite's percentiles"),
        (PACELINE, {"headline": ["request_goodput"]}, "needs an slo"),
        (PACELINE, {"engines": ["q"]}, "names engine 'q'"),
        (PACELINE, {"model": "random:huge"}, "the random shapes are"),
        (PACELINE, {"model": "${UNSET_MODEL}"}, "UNSET_MODEL is not set"),
        (PACELINE, {"qps": [1, 1]}, "would run twice"),
        (PACELINE, {"concurrency": [2, True]}, "concurrency should be a number with no separators"),
        (PACELINE, {"workload": {"num_prompts": "1.000"}}, "no separators (found '1.000')"),
        (PACELINE, {"model": "\ud83d"}, "half of a Unicode character"),
        ({"p": {"kind": "vllm", "args": {"max-loras": 1, "max_loras": 2}}}, {}, "max_loras is given twice"),
        ({"p": {"kind": "vlm"}}, {}, "engines.p.kind: there is no kind 'vlm'; did you mean 'vllm'?"),
        ({"p": {"kind": "vllm", "arg": {}}}, {}, "engines.p.arg: unknown key; did you mean 'args'?"),
        ({"p": {"kind": "openai"}}, {}, "needs a command or a url"),
        ({"p": {"kind": "openai", "url": "http://127.0.0.1:port"}}, {}, "engines.p.url: should be a URL"),
        ({"p": {"kind": "openai", "command": ["serve"]}}, {}, "needs {port}"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_cause(write_suite, engines, test, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        expand(read_suite(write_suite(engines, test)))


KEYS = st.sampled_from(["p", "max", "model", "name", "type", "test_name", "tests", "engines", "defaults"])
WORDS = ["", "inf", "p", "serving", "\0", "~x/", "\ud83d", "${", "ž" * 300, "random:", "http://"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from([*WORDS, 10**30, 1e308, math.nan]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=4,
)
NATIVE = {
    "version": 1,
    "model": "m",
    "args": {},
    "engines": {"p": {"kind": "paceline", "args": {"tensor_parallel_size": 1}, "sweep": {}, "model": "n"}},
    "tests": [
        {"name": "t", "type": "serving", "engines": ["p"], "qps": 1, "workload": {"input_len": 2}},
        {
            "name": "u",
            "type": "latency",
            "workload": {"dataset": "file", "path": "a"},
            "headline": ["ready_s"],
        },
        {"name": "a", "type": "accuracy", "limit": 2, "data_files": {"test": "a"}, "engines": {"p": {}}},
    ],
}
VLLMS = [
    {
        "test_name": "serving_a",
        "qps_list": [1],
        "server_parameters": {"model": "m", "tensor_parallel_size": 1},
        "client_parameters": {"dataset_name": "sharegpt", "dataset_path": "a", "goodput": "ttft:1"},
    },
    {"test_name": "latency_a", "parameters": {"model": "m", "n": 1}, "environment_variables": {"A": 1}},
    {"test_name": "a", "qps_list": [1], "common_parameters": {"model": "m"}, "tgi_server_parameters": {}},
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from([NATIVE, VLLMS, {"defaults": {"qps_list": [1]}, "tests": VLLMS}]), st.data(), JSON)
def test_no_edit_of_a_suite_gives_a_traceback(tmp_path_factory, sound, data, value):
    node = root = {"": json.loads(json.dumps(sound))}
    key = ""
    while isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 4)):
        node = node[key]
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    node[key] = value
    (path := tmp_path_factory.getbasetemp() / "edited.json").write_text(json.dumps(root[""]))
    try:
        assert expand(read_suite(path))
    except BadInput as error:
        assert "edited.json" in str(error) or "would run" in str(error)


def several(values):
    return st.lists(values, min_size=1, max_size=3, unique=True)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    models=several(st.sampled_from("abc")),
    qps=several(st.sampled_from([0.5, 1, 1.5, "inf"])),
    concurrency=several(st.none() | st.integers(1, 9)),
    lengths=several(st.integers(2, 9)),
    flags=several(st.sampled_from([2, "x", False, None])),
)
def test_cells_are_the_product_of_the_sweeps_and_keep_their_ids(tmp_path_factory, **axes):
    def cells(models, qps, concurrency, lengths, flags):
        test = {"name": "t", "type": "serving", "qps": qps, "concurrency": concurrency}
        engines = {"p": {"kind": "paceline", "sweep": {"flag": flags}}, "v": {"kind": "vllm"}}
        suite = {"model": models, "engines": engines, "tests": [test | {"workload": {"input_len": lengths}}]}
        (path := tmp_path_factory.getbasetemp() / "swept.json").write_text(json.dumps(suite))
        return {cell.info.id: (cell.launch, cell.test.workload) for cell in expand(read_suite(path))}

    found, (*sizes, flags) = (
        cells(**axes),
        (len(axes[key]) for key in ("models", "qps", "concurrency", "lengths", "flags")),
    )
    assert len(found) == math.prod(sizes) * (flags + 1)
    reordered = cells(**{key: values[::-1] for key, values in axes.items()})
    assert reordered.keys() == found.keys()
    assert all(found[id_] == each for id_, each in cells(**{k: v[:1] for k, v in axes.items()}).items())


@pytest.mark.slow
def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    script = Path(__file__).parents[1] / "past_limits.py"
    ended = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert {line.partition(": ")[2] for line in ended.stdout.splitlines()} == {"refused"}, ended.stdout


def test_a_later_format_is_refused_for_its_version(write_suite):
    with pytest.raises(BadInput, match="has version 2, and this paceline reads 1"):
        read_suite(write_suite(PACELINE, version=2, new_key=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Max_Concurency_List": [1]}, "did you mean 'max_concurrency_list'?"),
        ({"client_parameters": {"num-prompts": 1, "num_prompts": 2}}, "num_prompts is given twice"),
        ({"client_parameters": VLLMS[0]["client_parameters"] | {"ignore_eos": "no"}}, "true, false or"),
        ({"test_name": "startup_a", "parameters": {"model": "m"}}, "begins latency_ or throughput_"),
    ],
)
def test_a_slip_in_vllms_file_does_not_change_the_work_in_silence(tmp_path, change, message):
    (path := tmp_path / "tests.json").write_text(json.dumps([VLLMS[0] | change]))
    with pytest.raises(BadInput, match=f"tests.json: test 1: .*{re.escape(message)}"):
        read_suite(path)


def test_sweeps_and_settings_of_one_test(write_suite):
    engines = {"p": {"kind": "paceline", "sweep": {"max-num-seqs": [1, 2]}}, "v": {"kind": "vllm"}}
    swept = {"name": "a", "qps": [2, "inf"], "workload": {"input_len": [8, 16]}}
    own = {"name": "b", "engines": {"v": {"args": {"dtype": "half"}}}}
    suite = read_suite(write_suite(engines, swept, own, args={"dtype": "float32"}))
    cells = expand(suite)
    assert (len(cells), cells[0].info.id) == (13, "p[max_num_seqs=1]/a/qps=2,input_len=8")
    assert [group[0].launch.engine.args for group in by_launch(cells, list(engines))] == [
        {"dtype": "float32", "max_num_seqs": 1},
        {"dtype": "float32", "max_num_seqs": 2},
        {"dtype": "float32"},
        {"dtype": "half"},
    ]


def test_the_command_line_changes_a_suite(write_suite, tmp_path, monkeypatch):
    path = write_suite(
        PACELINE, {"name": "a"}, {"name": "b", "workload": {"dataset": "file", "path": "${F:-x.csv}"}}
    )
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    changes = ["num-prompts=5", "repeats=3", "engines.p.args.dtype=half", "tests.a.concurrency=4"]
    suite = read_suite(path, Choices(engines=["p", "sglang"], model="org/m", settings=changes))
    assert (suite.repeats, suite.model, suite.engines["p"].args) == (3, "org/m", {"dtype": "half"})
    assert [(test.workload.num_prompts, test.concurrency) for test in suite.tests] == [(5, 4), (None, None)]
    assert (suite.tests[1].workload.path, suite.engines["sglang"].kind) == (tmp_path / "x.csv", "sglang")
    monkeypatch.setenv("TEST_SELECTOR", "^b")
    assert [test.name for test in read_suite(path).tests] == ["b"]
    for choices, message in (
        (Choices(settings=["num_promts=1"]), "'num_prompts'"),
        (Choices("z"), "no test"),
        (Choices(engines=["http://127.0.0.1:port"]), "--engine should be a URL"),
    ):
        with pytest.raises(BadInput, match=message):
            read_suite(path, choices)


def test_a_word_of_a_command_is_not_mistaken_for_a_file_beside_the_suite(write_suite, tmp_path):
    (tmp_path / "serve").mkdir()
    (tmp_path / "server.py").touch()
    suite = read_suite(
        write_suite({"a": {"kind": "openai", "command": ["python", "server.py", "serve", "{port}"]}})
    )
    assert suite.engines["a"].command == ["python", str(tmp_path / "server.py"), "serve", "{port}"]


def test_the_published_schema_is_current_and_accepts_the_stock_suites(monkeypatch):
    monkeypatch.setenv("GSM8K_TEST", "test.jsonl")
    import jsonschema

    schema = json.loads(invoke("schema").stdout)
    assert schema == json.loads((ROOT / "docs" / "suite.schema.json").read_text()), "bench schema > that file"
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    for path in (ROOT / "suites").glob("*.json"):
        validator.validate(json.loads(path.read_text()))
        assert expand(read_suite(Path(path.stem)))
    assert not validator.is_valid(NATIVE | {"repeat": 2})


@pytest.mark.parametrize(
    ("name", "cells", "servers"),
    [
        ("genai-perf-tests", 4, 1),
        ("latency-tests", 3, 3),
        ("latency-tests-cpu", 1, 1),
        ("nightly-tests", 150, 10),
        ("serving-tests", 13, 4),
        ("serving-tests-cpu", 70, 2),
        ("serving-tests-cpu-2025", 32, 4),
        ("throughput-tests", 3, 3),
    ],
)
def test_check_accepts_vllms_files(public_data, name, cells, servers):
    ended = invoke("check", public_data / "vllm-suites" / f"{name}.json")
    assert ended.exit_code == 0
    assert f"Cells: {cells}. Servers: {servers}." in ended.stdout


def test_vllms_files_keep_their_meaning(public_data):
    def cell(name, select, *engines):
        return expand(
            read_suite(public_data / "vllm-suites" / f"{name}.json", Choices(select, list(engines)))
        )[0]

    latency = cell("latency-tests", "70B", "paceline")
    assert (latency.test.warmup, latency.test.iterations, latency.test.sampling) == (
        5,
        15,
        {"temperature": 1},
    )
    assert latency.launch.engine.args == {
        "tensor_parallel_size": 4,
        "load_format": "dummy",
        "enable_prefix_caching": False,
    }
    laid_over = cell("serving-tests-cpu", "tp2_random_128_2048", "sglang")
    assert laid_over.info.swept == {"qps": "inf", "concurrency": 12, "input_len": 128, "output_len": 2048}
    assert laid_over.launch.engine.args == {"tensor_parallel_size": 2, "dtype": "bfloat16"}
    assert not cell("serving-tests", "8B").test.workload.forces_length
    sonnet = cell("nightly-tests", "8B_tp1_sonnet_512_16").test.workload
    assert (sonnet.input_len, sonnet.output_len, sonnet.prefix_len, sonnet.forces_length) == (
        512,
        16,
        50,
        True,
    )
    assert cell("genai-perf-tests", "").test.endpoint == "chat"


def test_vllms_results_are_read_and_written_back(public_data, tmp_path):
    folder = public_data / "vllm-results"
    assert invoke("convert", folder, "--out", tmp_path / "run").exit_code == 0
    rows = read_summary(tmp_path / "run").rows
    assert [row.timed for row in rows] == ["in_process", "http", "http", "in_process"]
    assert invoke("convert", tmp_path / "run", "--out", tmp_path / "again").exit_code == 0
    for path in folder.iterdir():
        theirs = json.loads(path.read_text())
        ours = json.loads(next((tmp_path / "again").glob(f"{path.stem}*.json")).read_text())
        kept = theirs.keys() - {"date", "timestamp", "burstiness", "request_goodput:"}
        assert {key: ours[key] for key in kept} == {key: theirs[key] for key in kept}


def test_load_stands_in_for_vllm_bench_serve(wire, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    server = wire()
    flags = "--tokenizer random:tiny --dataset-name random --random-input-len 12"
    flags += " --random_output_len=5 --ignore-eos"
    flags += " --num-prompts 3 --max-concurrency 2 --goodput ttft:9000 tpot:9000 --top-p 0.5 --num-warmups 0"
    flags += " --metric-percentiles 99.9 --save-result --save-detailed --metadata tp=1"
    assert invoke("load", server.url + "/v1/", *flags.split()).exit_code == 0
    (path,) = tmp_path.glob("openai-infqps-concurrency2-wire-*.json")
    result = json.loads(path.read_text())
    assert (result["input_lens"], result["output_lens"], result["tp"]) == ([12] * 3, [5] * 3, "1")
    assert result["request_goodput"] == result["request_throughput"]
    assert "p99.9_ttft_ms" in result and server.timed[0].body["top_p"] == 0.5
    for wrong, message in (
        ("--num-promts 2", "'num_prompts'"),
        ("--ready-check-timeout-sec x", "ready_timeout_s"),
        ("--dataset-path chats.json", "dataset_path needs a dataset_name"),
        ("--goodput ttft=5", "such as ttft:500"),
        ("--temperature 0,7", "temperature must be a number"),
        ("--dataset-name timed_trace --timed-trace-sec-multiplier 0", "a number above 0"),
    ):
        with pytest.raises(BadInput, match=message):
            invoke("load", server.url, *wrong.split())


def test_nothing_is_reused_without_resume_and_nothing_is_lost(wire, write_suite, tmp_path):
    server, out = wire(), tmp_path / "out"
    suite = read_suite(write_suite({"a": server, "absent": {"kind": "tgi", "program": "/nowhere"}}))
    summary = run_suite(suite, out)
    assert (exit_status(summary, strict=False), exit_status(summary, strict=True)) == (0, 1)
    run_suite(suite, out, resume=True)
    assert len(server.timed) == 1
    (out / "csv").mkdir()
    run_suite(suite, out)
    assert len(server.timed) == 2 and not (out / "csv").exists()
    assert read_summary(out / ".earlier" / "1") == summary
    with pytest.raises(BadInput, match="differs in seed"):
        run_suite(suite.model_copy(update={"seed": 1}), out, resume=True)
    write_summary(converted := tmp_path / "converted", summary)
    run_suite(suite, converted)
    assert read_summary(converted / ".earlier" / "1") == summary


def test_a_trace_and_a_ramp_come_back_from_vllms_files_as_the_same_rows(wire, write_suite, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(
        '{"timestamp": 0, "input_length": 16, "output_length": 4, "hash_ids": [1]}'
    )
    ramp = {"name": "up", "ramp": {"start_qps": 50, "end_qps": 90}}
    replay = {"name": "day", "workload": {"dataset": "mooncake", "path": str(trace)}}
    summary = run_suite(read_suite(write_suite({"vllm": wire()}, ramp, replay)), tmp_path / "run")
    for row in summary.rows:
        row.valid = True  # On a busy machine the client may be late.
    files = export(summary, tmp_path / "files")
    assert [path.name.split("_")[2] for path in files] == ["ramp", "trace"]
    assert json.loads(files[0].read_text())["ramp_up_end_rps"] == 90
    back = read_results(files, "vllm", "m")
    assert [(row.id, row.headline) for row in back.rows] == [(row.id, row.headline) for row in summary.rows]


@pytest.mark.parametrize(("dataset", "qps"), [("timed_trace", "trace"), ("burstgpt", [4])])
def test_only_vllms_timed_trace_keeps_its_times_under_a_rate(tmp_path, dataset, qps):
    client = {"dataset_name": dataset, "dataset_path": "trace"}
    test = {"test_name": "serving_a", "qps_list": [4], "server_parameters": {"model": "m"}}
    (path := tmp_path / "tests.json").write_text(json.dumps([test | {"client_parameters": client}]))
    assert read_suite(path).tests[0].qps == qps


def test_a_replayed_trace_is_not_resumed_at_another_rate(wire, write_suite, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(
        '{"timestamp": 0, "input_length": 16, "output_length": 4, "hash_ids": [1]}'
    )
    engines, test = {"a": wire()}, {"workload": {"dataset": "mooncake", "path": str(trace)}}
    summary = run_suite(read_suite(write_suite(engines, test, name="same")), tmp_path / "out")
    assert summary.run.suite["tests"][0]["qps"] == "trace"
    with pytest.raises(BadInput, match='qps "trace" needs a dataset with times'):
        read_suite(write_suite(engines, {"qps": "trace"}))
    with pytest.raises(BadInput, match="burstiness needs a rate"):
        read_suite(write_suite(engines, test | {"burstiness": 0.5}))
    with pytest.raises(BadInput, match='speedup needs qps "trace"'):
        read_suite(write_suite(engines, {"qps": 2, "workload": test["workload"] | {"speedup": 2}}))
    at_once = read_suite(write_suite(engines, test | {"qps": "inf"}, name="same"))
    with pytest.raises(BadInput, match="differs in tests"):
        run_suite(at_once, tmp_path / "out", resume=True)


def test_a_bad_data_file_is_found_before_anything_starts(wire, write_suite, tmp_path):
    server = wire()
    suite = write_suite(
        {"a": server}, {}, {"name": "later", "workload": {"dataset": "file", "path": "no.csv"}}
    )
    with pytest.raises(BadInput, match=r"test later: .*no\.csv: No such file"):
        run_suite(read_suite(suite), tmp_path / "out")
    assert not server.timed and not (tmp_path / "out").exists()


def test_a_pass_that_resumed_with_other_code_says_so(wire, write_suite, tmp_path, monkeypatch):
    suite, out = read_suite(write_suite({"a": wire()}, {"name": "x"}, {"name": "y"})), tmp_path / "out"
    monkeypatch.setenv("BENCH_COMMIT", "first")
    run_suite(suite, out)
    record_path(out, "a/y", 0).unlink()
    monkeypatch.setenv("BENCH_COMMIT", "second")
    said = "Measured with other code than run.json names: commit second."
    assert [row.notes for row in run_suite(suite, out, resume=True).rows] == [[], [said]]


def test_check_looks_at_the_files_and_engines_that_accuracy_tests_name(tmp_path):
    tests = [
        {"name": "a", "type": "accuracy", "data_files": {"test": "questions.jsonl"}},
        {"name": "f", "type": "fidelity", "text_file": "text.txt", "limits": {"p": {"mean_error": 1}}},
    ]
    (path := tmp_path / "s.json").write_text(json.dumps({"model": "m", "engines": PACELINE, "tests": tests}))
    said = invoke("check", path).output
    assert "questions.jsonl does not exist" in said and "text.txt does not exist" in said
    with pytest.raises(BadInput, match="names engine 'q'"):
        invoke("check", path, "--set", 'limits={"q": {"mean_error": 1}}')


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_damaged_file_of_a_model_is_named(wire, run_rows, tmp_path, name):
    model = write_tokenizer(tmp_path / "model")
    Path(model, name).write_text("{")
    with pytest.raises(BadInput, match=f"{name} is not"):
        run_rows({"a": wire()}, model=model)


def test_a_secret_is_found_in_any_assignment():
    words = ["--set", "env=HF_TOKEN=abc=1234", "--api-key=wxyz", "max_tokens=4096", "=" * 5000]
    found = find_secrets(words)
    assert {"abc=1234", "wxyz"} <= set(found) and "4096" not in found


def test_a_switch_is_no_secret():
    settings = {"add_bos_token": False, "hf_token": "abc", "api_key": 1234}
    assert without_secrets(settings, []) == {"add_bos_token": False, "hf_token": "***", "api_key": "***"}
