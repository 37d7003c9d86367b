"""vLLM's other names for our settings, and the flags of its published recipes."""

import shlex
from pathlib import Path

import pytest

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.vllm_options import NAME_ALIASES
from paceline.server.flags import read_flags
from paceline.server.settings import ServerConfig


def read(line):
    return read_flags("serve", shlex.split(f"model {line}"), EngineConfig, FrontendConfig, ServerConfig)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--kv-cache-memory=4096", "--kv-cache-memory-bytes 4096"),
        ("--log-level DEBUG --max-num-queued-reqs 9", "--logging-level DEBUG --max-open-sequences 9"),
        ("--spec-method ngram --spec-tokens 3", "-sc.method ngram -sc.num_speculative_tokens 3"),
        ("""--spec-model a/b -sc '{"method": "eagle3"}'""", "-sc.model a/b -sc.method eagle3"),
        ("--mm-encoder-tp-mode data --mm-processor-cache-type shm --mamba-ssm-cache-dtype float32", ""),
        ("--gdn-prefill-backend triton --enable-eplb --nnodes 1 --node-rank 0", ""),
    ],
)
def test_flags_that_mean_the_same(theirs, ours):
    assert read(theirs) == read(ours)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--spec-tokens 3 -sc.num_speculative_tokens 2", "--spec-tokens and --speculative-config"),
        ("--log-level INFO --logging-level DEBUG", "give only one"),
        ("--nnodes 2", "only 1"),
    ],
)
def test_refusals(line, cause):
    with pytest.raises(ConfigError, match=cause):
        read(line)


def test_the_manual_lists_every_other_name():
    page = (Path(__file__).parents[3] / "docs/vllm.md").read_text()
    assert [name for name in NAME_ALIASES if f"`--{name.replace('_', '-')}`" not in page] == []
