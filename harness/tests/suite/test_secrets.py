"""No file of a run holds a secret, and hiding secrets damages nothing else."""

import gzip
import json
import lzma
import os
import subprocess
import sys

import busy_machine
import pytest
from answering_server import invoke

from paceline_bench.errors import BadInput

PLACES = (
    # URLs
    *("url_password", "url_query", "url_path", "proxy_password", "engine_option_path"),
    # Headers
    *("authorization", "custom_header", "header_variable", "bearer_key"),
    # Flags and request fields
    *("first_key", "second_key", "unknown_flag", "json_flag", "command_word", "set_option", "request_field"),
    # The environment
    *("pgpassword", "innocent_name", "expanded", "inherited", "description"),
    # What the server prints, and the harness never saw
    *("logged_header", "logged_url", "logged_password"),
)
SECRETS = {place: f"made{number}Up{place[::-1].replace('_', '')}" for number, place in enumerate(PLACES)}
TALKATIVE_SERVER = """
import os, re, runpy, sys
told = " ".join([*sys.argv, *(f"{name}={value}" for name, value in os.environ.items())])
print(told, sys.argv, dict(os.environ), sep="\\n")
print("each by itself:", *re.findall(r"made\\d+Up\\w+", told), sep="\\n")
print(open(__file__ + ".says").read(), flush=True)
if "--crash" in sys.argv:
    sys.exit(f"cannot start with {sys.argv}")
sys.argv[1:] = sys.argv[1:3]
runpy.run_module("paceline_bench.calibration.truth_server", run_name="__main__")
"""


def talkative_command(folder, says=""):
    """A server that prints its arguments and its environment in several forms, and then `says`."""
    folder.mkdir(exist_ok=True)
    (folder / "server.py").write_text(TALKATIVE_SERVER)
    (folder / "server.py.says").write_text(says)
    return [sys.executable, str(folder / "server.py"), "--port", "{port}"]


def stored_texts(folder):
    unpack = {".xz": lzma.decompress, ".gz": gzip.decompress}
    files = filter(os.path.isfile, folder.rglob("*"))
    return {
        path: unpack.get(path.suffix, bytes)(path.read_bytes()).decode(errors="replace") for path in files
    }


@pytest.mark.slow
def test_no_planted_secret_is_in_any_file_of_a_run(wire, write_suite, tmp_path):
    secret = SECRETS

    async def echoes(asked):
        asked.answer({"error": f"{asked.headers.get('authorization')} at {asked.path}: {asked.body}"}, 500)

    says = f"> Authorization: Basic {secret['logged_header']}\n"
    says += f"connecting to redis://app:{secret['logged_url']}@cache\npassword={secret['logged_password']}"
    talkative = {
        "kind": "openai",
        "command": [
            *talkative_command(tmp_path, says),
            *(secret["command_word"], "--api-key", secret["first_key"], secret["second_key"]),
            *("-H", f"Authorization: Bearer {secret['authorization']}"),
        ],
        "args": {
            "database": f"postgresql://app:{secret['url_password']}@db/main",
            "otlp_traces_endpoint": f"https://collector/v1/traces?x={secret['url_query']}",
            "also_send": f"X-Tenant: {secret['custom_header']}",
            "licence": secret["unknown_flag"],
            "loader_config": {"store": {"login": secret["json_flag"]}},
            "account": "id-${FROM_SHELL}",
        },
        "env": {
            "PGPASSWORD": secret["pgpassword"],
            "TEAM": secret["innocent_name"],
            "UPSTREAM": f"http://app:{secret['proxy_password']}@proxy:3128",
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-team={secret['header_variable']}",
        },
    }
    gateway = wire(echoes)
    engines = {
        "serves": talkative,
        "crashes": talkative | {"args": talkative["args"] | {"crash": True}},
        "remote": {"kind": "openai", "url": f"{gateway.url}/{secret['url_path']}", "api_key": "${KEY}"},
    }
    test = {"sampling": {"tenant": secret["request_field"]}}
    suite = write_suite(engines, test, description="For ${CUSTOMER}.")
    chosen = [
        word
        for name in (*engines, f"{gateway.url}/{secret['engine_option_path']}")
        for word in ("--engine", name)
    ]
    options = [*chosen, "--set", f"engines.serves.env.EXTRA={secret['set_option']}"]
    env = os.environ | {"KEY": secret["bearer_key"], "FROM_SHELL": secret["expanded"]}
    env |= {"NEVER_MENTIONED": secret["inherited"], "CUSTOMER": secret["description"]}

    bench = [sys.executable, busy_machine.__file__]
    ran = subprocess.run([*bench, "run", suite, "--out", "out", *options], cwd=tmp_path, env=env)
    assert ran.returncode == 1
    assert invoke("convert", tmp_path / "out", "--out", tmp_path / "out" / "for-vllm").exit_code == 0

    stored = stored_texts(tmp_path / "out")
    assert {path.suffix for path in stored} >= {".json", ".xz", ".log", ".md", ".html", ".commands"}
    leaks = {place: path.name for path, text in stored.items() for place in PLACES if secret[place] in text}
    assert leaks == {}
    # The secrets did reach the servers, and what is safe was kept.
    assert gateway.timed[0].headers["authorization"] == f"Bearer {secret['bearer_key']}"
    assert gateway.timed[0].body["tenant"] == secret["request_field"]
    summary = json.loads(stored[tmp_path / "out" / "summary.json"])
    assert [row["status"] for row in summary["rows"]] == ["ok", "invalid", "invalid", "invalid"]
    assert "cannot start with" in summary["rows"][1]["problems"][0]
    kept = summary["run"]["suite"]
    assert (kept["description"], kept["engines"]["remote"]["api_key"]) == ("For ${CUSTOMER}.", "${KEY}")
    assert kept["engines"]["serves"]["args"]["database"] == "postgresql://db/***"
    assert kept["engines"]["serves"]["args"]["account"] == "***${FROM_SHELL}"
    log = next(
        text for path, text in stored.items() if path.name.startswith("serves") and path.suffix == ".log"
    )
    assert "NEVER_MENTIONED=${NEVER_MENTIONED}" in log and "PGPASSWORD=***" in log


def test_the_stored_command_line_can_be_run_again_but_for_its_secrets(wire, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = wire().url
    flags = "--tokenizer random:tiny --dataset-name random --num-prompts 1 --input-len 8 --output-len 2 "
    flags += "--goodput ttft:9000 tpot:9000 --out out --api-key"
    words = ["load", url, *flags.split(), "made1Up", "--extra-body", '{"top_k": 1, "tenant": "made2Up"}']
    monkeypatch.setattr(sys, "argv", ["bench", *words])
    assert invoke(*words).exit_code == 0
    command = json.loads((tmp_path / "out" / "run.json").read_text())["run"]["command"]
    assert command == f"""bench load {url} {flags} '***' --extra-body '{{"top_k":1,"tenant":"***"}}'"""


@pytest.mark.slow
def test_a_short_key_damages_no_path(run_rows, patience, tmp_path):
    folder = tmp_path / "test"
    command = talkative_command(folder, says="my key is test, and the latest data is in data/test/x")
    (row,) = run_rows({"a": {"kind": "openai", "command": command, "api_key": "test"}}, {"name": "test"})
    stored_suite = json.loads((tmp_path / "out" / "run.json").read_text())["run"]["suite"]
    assert row.server.command[1].endswith("/test/server.py")
    assert stored_suite["engines"]["a"]["command"][1].endswith("/test/server.py")
    assert (stored_suite["tests"][0]["name"], stored_suite["engines"]["a"]["api_key"]) == ("test", "***")
    log = (tmp_path / "out" / row.server.log).read_text()
    assert "my key is ***, and the latest data is in data/test/x" in log


def test_a_message_that_is_cut_short_keeps_no_part_of_a_key(wire, run_rows):
    async def echoes(asked):
        asked.answer(b"x " * 140 + asked.headers["authorization"].split()[1].encode(), 500)

    (row,) = run_rows({"a": {"kind": "openai", "url": wire(echoes).url, "api_key": "made1UpKey" * 4}})
    assert "http_500" in row.problems[0] and "made1UpKey" not in row.problems[0]


def test_what_describes_a_run_is_kept(write_suite):
    args = {
        "quantization": "awq_marlin",
        "max_model_len": 131072,
        "kv_cache_memory_bytes": 85899345920,
        "speculative_config": {"method": "eagle3", "model": "org/draft", "num_speculative_tokens": 3},
        "attention_backend": "FLASH_ATTN",
        "add_bos_token": False,
        "hf_token": 1234,
    }
    env = {
        "CUDA_VISIBLE_DEVICES": "0,1",
        "OMP_NUM_THREADS": 8,
        "TRITON_CACHE_DIR": "/tmp/not/yet",
        "PIN": 1234,
    }
    printed = invoke("check", write_suite({"v": {"kind": "vllm", "args": args, "env": env}})).stdout
    assert "CUDA_VISIBLE_DEVICES=0,1 OMP_NUM_THREADS=8 TRITON_CACHE_DIR=/tmp/not/yet PIN='***'" in printed
    assert (
        "--quantization awq_marlin --max-model-len 131072 --kv-cache-memory-bytes 85899345920 "
        """--speculative-config '{"method":"eagle3","model":"org/draft","num_speculative_tokens":3}' """
        "--attention-backend FLASH_ATTN --no-add-bos-token --hf-token '***'"
    ) in printed


@pytest.mark.parametrize(
    ("engine", "top"),
    [
        ({"sweep": {"api_key": ["one", "two"]}}, {}),
        ({"sweep": {"store": ["s3://app:made1Up@bucket"]}}, {}),
        ({"sweep": {"tenant": ["${TENANT}"]}}, {}),
        ({}, {"model": "https://app:made1Up@models/m.gguf"}),
    ],
)
def test_a_secret_that_would_name_a_row_is_refused(write_suite, monkeypatch, engine, top):
    monkeypatch.setenv("TENANT", "made2UpTenant")
    with pytest.raises(BadInput, match="would be stored in the names of its rows"):
        invoke("check", write_suite({"v": {"kind": "vllm"} | engine}, **top))
