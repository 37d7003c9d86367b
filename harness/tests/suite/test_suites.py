"""Reading a suite: its validation, its sweeps, and the options that change it."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from answering_server import invoke
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_bench.engines.command import build_command
from paceline_bench.errors import BadInput
from paceline_bench.runner.cells import by_launch, expand
from paceline_bench.suite.allow_list import AllowList
from paceline_bench.suite.schema import Engine, Suite
from paceline_bench.suite_reader import Choices, read_suite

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
        (PACELINE, {"sampling": {"n": "${UNSET_N}"}}, "UNSET_N is not set"),
        (PACELINE, {"sampling": {"top_p": "0,9"}}, "sampling: top_p should be a number (found '0,9')"),
        (PACELINE, {"qps": [1, 1]}, "would run twice"),
        (PACELINE, {"concurrency": [2, True]}, "concurrency should be a number with no separators"),
        (PACELINE, {"workload": {"num_prompts": "1.000"}}, "no separators (found '1.000')"),
        (PACELINE, {"model": "\ud83d"}, "half of a Unicode character"),
        ({"p": {"kind": "vllm", "args": {"max-loras": 1, "max_loras": 2}}}, {}, "max_loras is given twice"),
        ({"p": {"kind": "vlm"}}, {}, "engines.p.kind: there is no kind 'vlm'; did you mean 'vllm'?"),
        ({"p": {"kind": "vllm", "arg": {}}}, {}, "engines.p.arg: unknown key; did you mean 'args'?"),
        ({"p": {"kind": "vllm", "repeats": 3}}, {}, "did you mean it for the top level?"),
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
VLLM_TESTS = [
    {
        "test_name": "serving_a",
        "qps_list": [1],
        "server_parameters": {"model": "m", "tensor_parallel_size": 1},
        "client_parameters": {"dataset_name": "sharegpt", "dataset_path": "a", "goodput": "ttft:1"},
    },
    {"test_name": "latency_a", "parameters": {"model": "m", "n": 1}, "environment_variables": {"A": 1}},
    {"test_name": "a", "qps_list": [1], "common_parameters": {"model": "m"}, "tgi_server_parameters": {}},
]


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from([NATIVE, VLLM_TESTS, {"defaults": {"qps_list": [1]}, "tests": VLLM_TESTS}]),
    st.data(),
    JSON,
)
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

    found = cells(**axes)
    *sizes, flags = (len(axes[key]) for key in ("models", "qps", "concurrency", "lengths", "flags"))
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
        (Choices(settings=["tests.z.qps=1"]), "has nothing at tests.z to hold it"),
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


def test_a_random_models_config_is_found_beside_the_suite(write_suite, tmp_path):
    for folder in ("configs/small", "tiny"):
        (tmp_path / folder).mkdir(parents=True)
    models = ["random:configs/small", "random:tiny", "random:Qwen/Qwen3-0.6B"]
    suite = read_suite(write_suite(PACELINE, {"model": models}))
    assert suite.tests[0].model == [f"random:{tmp_path}/configs/small", *models[1:]]


@pytest.mark.slow
def test_the_published_schema_is_current_and_accepts_the_stock_suites(monkeypatch):
    monkeypatch.setenv("GSM8K_TEST", "test.jsonl")
    monkeypatch.setenv("AGENT_TRACES", "traces")
    import jsonschema

    schema = json.loads(invoke("schema").stdout)
    assert schema == json.loads((ROOT / "docs" / "suite.schema.json").read_text()), "bench schema > that file"
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    for path in (ROOT / "suites").glob("*.json"):
        validator.validate(json.loads(path.read_text()))
        assert expand(read_suite(Path(path.stem)))
    assert not validator.is_valid(NATIVE | {"repeat": 2})


def test_a_run_of_a_stock_suite_stores_every_flag():
    """Or a published run would not say how its peers were tuned."""
    for path in (ROOT / "suites").glob("*.json"):
        flags = [engine.get("args", {}) for engine in json.loads(path.read_text())["engines"].values()]
        assert AllowList().value("args", flags) == flags, path.name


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


def test_the_prefix_cache_s_setting_may_be_quoted():
    def engine(**fields):
        return Engine.model_validate({"kind": "paceline"} | fields)

    assert engine(args={"enable-prefix-caching": "False"}).args == {"enable_prefix_caching": False}
    assert engine(args={"enable_prefix_caching": ""}).args == {"enable_prefix_caching": True}
    swept = engine(sweep={"enable_prefix_caching": ["true", "false", None]})
    assert swept.sweep == {"enable_prefix_caching": [True, False, None]}
    with pytest.raises(ValueError, match="must be true or false, not 'sometimes'"):
        engine(args={"enable_prefix_caching": "sometimes"})


@pytest.mark.parametrize(("key", "meant"), [("N", "n"), ("temprature", "temperature"), ("top-p", "top_p")])
def test_a_mistyped_sampling_field_is_refused_and_a_server_s_own_passes(key, meant):
    test = {"name": "t", "type": "serving", "workload": {"num_prompts": 1, "input_len": 8, "output_len": 8}}
    suite = {"version": 1, "name": "s", "model": "m", "engines": {"a": {"kind": "paceline"}}}
    own = dict.fromkeys(("top_a", "top_logprobs", "repeat_penalty", "min_tokens", "n_probs"), 1)
    Suite.model_validate(suite | {"tests": [test | {"sampling": own}]})
    with pytest.raises(ValueError, match=f"unknown key '{key}'; did you mean '{meant}'"):
        Suite.model_validate(suite | {"tests": [test | {"sampling": {key: 1}}]})


def test_a_variable_gives_a_request_s_field_its_json_value(write_suite, monkeypatch):
    monkeypatch.setenv("HEAT", ".7")
    fields = {
        "temperature": ("${HEAT}", 0.7),
        "n": ("${CHOICES:-2}", 2),
        "top_k": ("40", 40),
        "top_a": ("${TOP_A:-0.50}", 0.5),
        "chat_template_kwargs": ({"enable_thinking": "${THINK:-false}"}, {"enable_thinking": False}),
        "stop": (["${STOP:-END}", "7"], ["END", "7"]),
    }
    sampling = {key: written for key, (written, _) in fields.items()} | {"top_p": "${TOP_P:-}"}
    (test,) = read_suite(write_suite(PACELINE, {"sampling": sampling})).tests
    assert json.dumps(test.sampling) == json.dumps({key: read for key, (_, read) in fields.items()})


@pytest.mark.parametrize(
    ("engine", "variants"),
    [
        ({"args": {"quantization": "${Q:-}", "lora_modules": ["${Q:-}"]}}, [""]),
        ({"args": {"lora_modules": ["${Q:-}", "a=b"]}}, ["--lora-modules a=b"]),
        ({"args": {"enforce_eager": ""}}, ["--enforce-eager"]),
        ({"args": {"enforce_eager": "${Q:-false}"}}, ["--no-enforce-eager"]),
        ({"args": {"revision": "${Q:-1.10}"}}, ["--revision 1.10"]),
        ({"args": {"speculative_config": {"k": "${Q:-3}"}}}, ['--speculative-config {"k":3}']),
        ({"sweep": {"quantization": ["${Q:-}", "fp8"]}}, ["", "--quantization fp8"]),
    ],
)
def test_a_variable_in_a_flag(write_suite, engine, variants):
    path = write_suite({"sampling": {"kind": "paceline", "env": {"A": "${Q:-}"}} | engine})
    commands = [build_command(cell.launch, "PORT", Path()) for cell in expand(read_suite(path))]
    assert [" ".join(each.words).partition("PORT")[2].strip() for each in commands] == variants
    assert commands[0].env["A"] == ""


def test_a_flag_that_expands_to_nothing_yields_to_the_suite_s_and_to_the_command_line(write_suite):
    path = write_suite({"p": {"kind": "paceline", "args": {"dtype": "${Q:-}", "quantization": "${Q:-}"}}})
    (cell,) = expand(read_suite(path, Choices(settings=["quantization=fp8"])))
    assert cell.launch.engine.args == {"quantization": "fp8"}
    path = write_suite({"p": {"kind": "paceline", "args": {"dtype": "${Q:-}"}}}, args={"dtype": "half"})
    assert expand(read_suite(path))[0].launch.engine.args == {"dtype": "half"}


def test_variables_in_one_of_vllm_s_suites(tmp_path):
    server, client = {"model": "m", "quantization": "${Q:-}"}, {"temperature": "${Q:-0.7}"}
    entry = {"test_name": "serving_a", "qps_list": [1], "server_parameters": server}
    (path := tmp_path / "s.json").write_text(json.dumps([entry | {"client_parameters": client}]))
    (cell,) = expand(read_suite(path))
    assert "quantization" not in cell.launch.engine.args and cell.test.sampling == {"temperature": 0.7}
