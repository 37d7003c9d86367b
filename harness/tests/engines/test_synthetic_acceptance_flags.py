import json
from types import SimpleNamespace

import pytest

from paceline_bench.engines.command import flags
from paceline_bench.engines.speculation import asks_for_speculation, synthetic_acceptance_length

SYNTHETIC = {"method": "mtp", "rejection_sample_method": "synthetic"}
BY_LENGTH = SYNTHETIC | {"synthetic_acceptance_length": 3.39}


def launched(words, env, log=""):
    process = SimpleNamespace(command=SimpleNamespace(words=words), env=env, log_text=lambda: log)
    return SimpleNamespace(processes=[process], kind=SimpleNamespace(counts=False))


def test_settings_from_a_file_are_read_from_vllms_log():
    log = f"INFO non-default args: { {'model': 'm', 'speculative_config': BY_LENGTH} }"
    assert synthetic_acceptance_length(launched(["vllm", "--config", "a.yaml"], {}, log)) == 3.39


@pytest.mark.parametrize(
    ("words", "env", "length", "speculates"),
    [
        (flags("speculative_config", BY_LENGTH), {}, 3.39, True),
        (flags("speculative_config", json.dumps(BY_LENGTH)), {}, 3.39, True),
        (["-sc", json.dumps(SYNTHETIC | {"synthetic_acceptance_rates": [0.9, 0.8, 0.69]})], {}, 3.39, True),
        ([f"--speculative_config.{key}={value}" for key, value in BY_LENGTH.items()], {}, 3.39, True),
        (flags("speculative_config", {"method": "ngram"}), {}, None, True),
        (["sglang", "--speculative-algorithm", "NEXTN"], {"SGLANG_SIMULATE_ACC_LEN": "2.5"}, 2.5, True),
        (["vllm", "--no-speculation"], {"SGLANG_SIMULATE_ACC_LEN": "2.5"}, None, False),
    ],
)
def test_a_launch_shows_its_acceptance(words, env, length, speculates):
    running = launched(words, env)
    assert (synthetic_acceptance_length(running), asks_for_speculation(running)) == (length, speculates)
