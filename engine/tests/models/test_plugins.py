"""The plugin interface, which every release keeps, and the docs' examples of it."""

import inspect
import re
import sys
import tomllib
from pathlib import Path

import pytest
from tiny_checkpoints import QUANTIZED, logprob_error, quantized_errors, start_small
from tiny_engines import TOLERANCE
from tiny_models import NO_SPECIAL_IDS

from paceline import plugins
from paceline.config import ConfigError

DOCS = Path(__file__).parents[3] / "docs"
# Each name's first parameters, then its members.
KEPT = {
    "Attention": "heads spec cos_sin scale query_norm key_norm soft_cap sinks | kv_sharing_target",
    "Batch": "| ids positions query_start_loc keep_wanted",
    "CacheSpec": "kv_heads head_size window | chunk_size",
    "ConfigError": "|",
    "Format": "settings | read",
    "Llama": "config source context | block",
    "LlamaBlock": "| adjust has_bias load_mlp config source index attention",
    "Model": "| attentions forward logits",
    "Norm": "weight eps |",
    "Quantized": "levels codes scales group offsets |",
    "Source": "| prefix tensor stored skip device dtype",
    "Vocabulary": "source size hidden embedding head tied | embed head",
    "cos_sin_table": "config source context |",
    "load_linear": "source inputs outputs bias |",
    "load_mlp": "source hidden inner activation bias |",
}


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what pip would, for a page's pyproject.toml and a module."""

    def install(page, code):
        project = tomllib.loads(snippets(page, "toml")[0])["project"]
        name, ((group, entries),) = project["name"], project["entry-points"].items()
        (tmp_path / f"{name}.py").write_text(code)
        (about := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (about / "entry_points.txt").write_text("\n".join([f"[{group}]", *map("=".join, entries.items())]))
        monkeypatch.syspath_prepend(tmp_path)
        sys.modules.pop(name, None)

    return install


def test_the_docs_list_exactly_the_public_names():
    table = (DOCS / "models.md").read_text().partition("## Plugins")[2]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    assert sorted(listed) == sorted(plugins.__all__) == sorted(KEPT)


@pytest.mark.parametrize("name", KEPT)
def test_a_name_keeps_its_parameters_and_members(name):
    public, (parameters, members) = getattr(plugins, name), (part.split() for part in KEPT[name].split("|"))
    if parameters:
        assert list(inspect.signature(public).parameters)[: len(parameters)] == parameters
    assigned = public.__init__.__code__.co_names if name == "LlamaBlock" else ()
    assigned += public.load_attention.__code__.co_names if name == "LlamaBlock" else ()
    assert set(members) <= {*dir(public), *getattr(public, "__annotations__", ()), *assigned}


@pytest.mark.parametrize("code", snippets("models.md", "python"), ids=["subclass", "layers"])
def test_the_docs_model_matches_transformers(tiny_model, install, code):
    folder = tiny_model("SeedOss", head_dim=16, **NO_SPECIAL_IDS)
    with pytest.raises(ConfigError, match="SeedOssForCausalLM is not supported"):
        start_small(folder, model_impl="paceline")
    install("models.md", code)
    assert logprob_error(folder, model_impl="paceline") < TOLERANCE


def test_the_docs_format_matches_its_library(install):
    settings = dict(device="cpu", hf_overrides={"quantization_config": {"quant_method": "rows"}})
    with pytest.raises(ConfigError, match="quantised with rows"):
        quantized_errors(QUANTIZED / "compressed-int8", **settings)
    install("quantization.md", *snippets("quantization.md", "python"))
    assert quantized_errors(QUANTIZED / "compressed-int8", **settings).mean() < 3e-4
    with pytest.raises(ConfigError, match="dummy cannot imitate rows"):
        quantized_errors(QUANTIZED / "compressed-int8", load_format="dummy", **settings)


def test_a_plugin_that_cannot_be_imported_is_named(install):
    install("quantization.md", "import absent")
    with pytest.raises(ConfigError, match=r"the plugin rows:Rows for rows fails.*absent"):
        quantized_errors(
            QUANTIZED / "compressed-int8", hf_overrides={"quantization_config": {"quant_method": "rows"}}
        )
