import importlib.util
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from answering_server import answering, invoke, recall, write_tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

from paceline_bench.errors import BadInput
from paceline_bench.gates.checks import check_rows
from paceline_bench.gates.file import gate_paths, parse_gate, read_gate
from paceline_bench.gates.run import gate_suite
from paceline_bench.results.rows import Row

GATES = Path(__file__).parents[3] / "ci" / "gates"
GATE = """model_name: {model}
tasks:
- name: paceline_recall
  metrics:
  - name: exact_match,number
    value: 0.9
limit: 20
num_fewshot: 0
"""


def outcomes(junit):
    cases = ElementTree.parse(junit).iter("testcase")
    return [next((child.tag for child in case if child.tag != "system-out"), "passed") for case in cases]


def test_vllms_gates_load(public_data):
    folder = public_data / "lm-eval-configs"
    gates = {path.stem: read_gate(path) for file in folder.iterdir() for path in gate_paths(file)}
    suites = {name: gate_suite(name, gate, "vllm", None, {}) for name, gate in gates.items()}
    assert len(suites) == len(list(folder.glob("*.yaml"))) > 0
    assert not any(gate.model_extra for gate in gates.values())
    assert suites["Qwen2.5-VL-7B-Instruct"].tests[0].endpoint == "chat"
    engine = suites["NVIDIA-Nemotron-3-Nano-30B-A3B-FP8"].engines["vllm"]
    assert engine.env["VLLM_FLASHINFER_MOE_BACKEND"] == "throughput"
    assert (engine.args["kv_cache_dtype"], engine.args["max_model_len"]) == ("fp8", 262144)
    for suite in suites.values():
        assert suite.engines["vllm"].args.keys().isdisjoint({"enforce_eager", "trust_remote_code"})


@pytest.mark.parametrize(
    ("higher_is_better", "measured", "outcome"),
    [
        (True, 0.46, "passed"),
        (True, 0.459, "failed"),
        (True, 0.9, "passed"),
        (False, 0.54, "passed"),
        (False, 0.541, "failed"),
        (False, 0.1, "passed"),
        (True, None, "failed"),
        (False, None, "failed"),
    ],
)
def test_the_rule_is_one_sided_and_follows_the_metric(higher_is_better, measured, outcome):
    gate = parse_gate(yaml.safe_load(GATE.format(model="m").replace("0.9", "0.5")), Path())
    score = {"value": measured, "interval": None, "higher_is_better": higher_is_better}
    names = dict.fromkeys(("id", "case", "engine", "test_name", "type", "model"), "paceline_recall")
    row = Row(**names, status="ok", valid=True, scores={"exact_match,number": score}, questions=601)
    (check,) = check_rows("gate", gate, [row])
    assert (check.outcome, check.warning) == (outcome, "")


@pytest.mark.slow
def test_a_list_runs_every_gate_and_writes_junit(tmp_path):
    gate = GATE.format(model=write_tokenizer(tmp_path / "model"))
    (tmp_path / "easy.yaml").write_text(gate.replace("0.9", "0.2"))
    (tmp_path / "hard <1>.yaml").write_bytes(b"\xef\xbb\xbf" + gate.replace("\n", "\r\n").encode())
    (tmp_path / "list.txt").write_text("# gates\neasy.yaml\n\n  hard <1>.yaml \n")
    with answering(lambda prompt: recall(prompt) if int(recall(prompt)[1]) < 6 else " 1") as server:
        result = invoke("gate", tmp_path / "list.txt", "--engine", server.url, "--out", tmp_path / "out")
        assert (
            invoke(
                "gate", tmp_path / "easy.yaml", "--engine", server.url, "--out", tmp_path / "one"
            ).exit_code
            == 0
        )
    assert result.exit_code == 1 and outcomes(tmp_path / "out" / "junit.xml") == ["passed", "failure"]
    assert "at least 0.828" in result.output
    assert "20 questions are too few to detect a drop of 8%; that takes 67" in result.output


@pytest.mark.slow
@pytest.mark.parametrize("change", [("_recall", "_perplexity"), ("match,number", "match")])
def test_a_gate_that_checked_nothing_does_not_pass(tmp_path, change):
    (path := tmp_path / "gate.yaml").write_text(
        GATE.format(model=write_tokenizer(tmp_path / "m")).replace(*change)
    )
    with answering() as server:
        assert invoke("gate", path, "--engine", server.url, "--out", tmp_path).exit_code == 1
    assert outcomes(tmp_path / "junit.xml") == ["error"]


@pytest.mark.slow
def test_a_skipped_gate_fails_its_list(tmp_path):
    gate = GATE.format(model=write_tokenizer(tmp_path / "model"))
    (tmp_path / "runs.yaml").write_text(gate)
    (tmp_path / "needs logprobs.yaml").write_text(gate.replace("_recall", "_perplexity"))
    (tmp_path / "list.txt").write_text("runs.yaml\nneeds logprobs.yaml\n")
    with answering() as server:
        result = invoke("gate", tmp_path / "list.txt", "--engine", server.url, "--out", tmp_path / "out")
    assert result.exit_code == 1 and "no log-probabilities" in result.output
    assert outcomes(tmp_path / "out" / "junit.xml") == ["passed", "error"]


@pytest.mark.slow
def test_an_interrupted_list_leaves_no_junit_file_that_passes(tmp_path):
    gate = GATE.format(model=write_tokenizer(tmp_path / "model"))
    for name in "ab":
        (tmp_path / f"{name}.yaml").write_text(gate)
    (tmp_path / "list.txt").write_text("a.yaml\nb.yaml\n")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "2-b").write_text("A file, where the second gate needs its folder.")
    with answering() as server, pytest.raises((BadInput, OSError)):
        invoke("gate", tmp_path / "list.txt", "--engine", server.url, "--out", tmp_path / "out")
    assert outcomes(tmp_path / "out" / "junit.xml") == ["passed", "error"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["limit", "num_fewshot", "model_name"])
def test_a_gate_may_leave_a_key_to_the_command_line(tmp_path, key):
    (path := tmp_path / "gate.yaml").write_text(re.sub(f"{key}: .*\n", "", GATE.format(model="m")))
    options = ["--model", write_tokenizer(tmp_path / "model"), "--limit", 3, "--out", tmp_path / "out"]
    with answering() as server:
        assert invoke("gate", path, "--engine", server.url, *options).exit_code == 0
    assert len(server.asked) == 3


@pytest.fixture
def server_args(tmp_path):
    """Returns the flags that `bench gate` gives vLLM. It is not installed, so no server starts."""

    def args(more_keys, *options):
        (path := tmp_path / "gate.yaml").write_text(
            GATE.format(model=write_tokenizer(tmp_path / "m")) + more_keys
        )
        invoke("gate", path, "--engine", "vllm", "--out", tmp_path / "out", *options)
        return json.loads((tmp_path / "out" / "run.json").read_text())["run"]["suite"]["engines"]["vllm"][
            "args"
        ]

    if importlib.util.find_spec("vllm") or shutil.which("vllm"):
        pytest.skip("vLLM is installed, and would be started")
    return args


@pytest.mark.slow
def test_a_gate_tests_the_default_path_unless_it_asks_for_another(server_args):
    assert "enforce_eager" not in server_args("")
    assert server_args("enforce_eager: true\n")["enforce_eager"]


@pytest.mark.slow
def test_only_the_flag_lets_a_gate_run_remote_code(server_args):
    assert "trust_remote_code" not in server_args("trust_remote_code: true\n")
    assert server_args("trust_remote_code: true\n", "--trust-remote-code")["trust_remote_code"]


@pytest.mark.parametrize("variable", ["PYTHONPATH", "LD_PRELOAD", "HF_ENDPOINT"])
def test_a_gates_environment_loads_no_code_without_the_flag(server_args, variable):
    with pytest.raises(BadInput, match=f"sets {variable}.*--trust-remote-code"):
        server_args(f"env_vars:\n  {variable}: elsewhere\n")


def test_a_cache_dtype_is_applied_or_refused():
    gate = parse_gate(yaml.safe_load(GATE.format(model="m") + "kv_cache_dtype: fp8\n"), Path())
    with pytest.raises(BadInput, match="cannot pass to sglang"):
        gate_suite("g", gate, "sglang", None, {})
    suite = gate_suite("g", gate, "sglang", None, {"kv-cache-dtype": "fp8_e4m3"})
    assert suite.engines["sglang"].args["kv_cache_dtype"] == "fp8_e4m3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GATE + "rtoll: 0.01\n", "unknown key 'rtoll'; did you mean 'rtol'"),
        (GATE + "limit: 5\n", "'limit' appears twice"),
        (GATE + "rtol: 8\n", "rtol: should be less than 1"),
        (GATE.replace("0.9", "0,9"), r"tasks\[0\].metrics\[0\].value"),
        (GATE.replace("model_name: {model}\n", ""), "model_name: is required"),
        (GATE.replace("  - name", "\t- name"), "line 5 is not valid YAML"),
        (GATE + "gen_kwargs: temperature=0,7\n", "gen_kwargs: write key=value"),
        (GATE + "rtol: no\n", "rtol should be a number"),
        (GATE.replace("limit: 20", "limit: 1.0"), "one question or all"),
        (GATE.replace("limit: 20", "limit: 1:30"), "limit: should be a valid integer"),
        (GATE + "when: 2024-13-01\n", "is not valid YAML"),
        (GATE + "version: 2\nrtols: 1\n", "has version 2"),
        ("", "is not a gate"),
    ],
    ids=range(13),
)
def test_a_bad_gate_names_its_file_and_the_cause(tmp_path, text, message):
    (path := tmp_path / "gate.yaml").write_text(text.replace("{model}", "m"))
    with pytest.raises(BadInput, match=f"gate.yaml.*{message}"):
        read_gate(path)


def test_a_gate_means_what_it_shows(tmp_path):
    (tmp_path / "modèle").mkdir()
    text = GATE.format(model="modèle").replace("20", "0250") + "include_path: tasks\n"
    (path := tmp_path / "gate.yaml").write_text(text, encoding="utf-8")
    gate = read_gate(path)
    assert (gate.limit, gate.model_name, gate.include_path) == (
        250,
        str(tmp_path / "modèle"),
        tmp_path / "tasks",
    )
    (tmp_path / "list.txt").write_text("# gates\ngate.yaml\ngate.yml\n")
    with pytest.raises(BadInput, match=r"list.txt, line 3: there is no file 'gate.yml'"):
        gate_paths(tmp_path / "list.txt")


def test_another_model_brings_its_own_tokenizer_unless_it_is_one_file(tmp_path):
    gate = parse_gate(yaml.safe_load(GATE.format(model="first")), Path())
    assert gate_suite("g", gate, "paceline", "second", {}).model == "second"
    (gguf := tmp_path / "m.gguf").touch()
    suite = gate_suite("g", gate, "paceline", str(gguf), {})
    assert (suite.model, suite.engines["paceline"].model) == ("first", str(gguf))


def test_a_flag_is_checked_as_a_suites_would_be():
    gate = parse_gate(yaml.safe_load(GATE.format(model="m")), Path())
    assert (
        gate_suite("g", gate, "vllm", None, {"max-model-len": 9}).engines["vllm"].args["max_model_len"] == 9
    )
    with pytest.raises(BadInput, match="tensor_parallel_size must be a whole number"):
        gate_suite("g", gate, "vllm", None, {"tensor-parallel-size": "two"})


def test_record_never_overwrites(tmp_path):
    (path := tmp_path / "gate.yaml").write_text("mine")
    with pytest.raises(BadInput, match="exists"):
        invoke("gate", path, "--record", "--model", "m", "--task", "t")
    assert path.read_text() == "mine"


@pytest.mark.slow
def test_record_refuses_a_score_that_is_not_a_number(tmp_path):
    shape = GPT2Config(n_layer=1, n_embd=8, n_head=1, n_positions=2048)
    model = GPT2LMHeadModel(shape)
    model.transformer.ln_f.weight.data.fill_(float("nan"))
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    with pytest.raises(BadInput, match="scored nan in word_perplexity"):
        invoke(
            "gate", tmp_path / "gate.yaml", "--record", "--model", tmp_path, "--task", "paceline_perplexity"
        )
    assert not (tmp_path / "gate.yaml").exists()


@pytest.mark.nightly
def test_smollm2_passes_its_gate_and_a_wrong_rope_base_fails_it(smollm2, tmp_path):
    sound = invoke("gate", GATES / "models.txt", "--out", tmp_path / "sound")
    assert sound.exit_code == 0, sound.output
    faulty = invoke(
        "gate", GATES / "models.txt", "--out", tmp_path / "faulty", "--engine", smollm2["rope"], "--limit", 12
    )
    assert faulty.exit_code == 1
    assert set(outcomes(tmp_path / "faulty" / "junit.xml")) == {"failure"}


@pytest.mark.slow
def test_record_gives_the_committed_perplexity(tmp_path):
    committed = read_gate(GATES / "SmolLM2-135M-Instruct.yaml")
    invoke(
        "gate",
        tmp_path / "new.yaml",
        "--record",
        "--model",
        committed.model_name,
        "--task",
        "paceline_perplexity",
    )
    (recorded,) = read_gate(tmp_path / "new.yaml").tasks
    (expected,) = (task for task in committed.tasks if task.name == recorded.name)
    assert [m.value for m in recorded.metrics] == pytest.approx([m.value for m in expected.metrics], rel=1e-3)
