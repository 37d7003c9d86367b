"""Batch files, config files and chat templates, as editors and shells save them."""

import json
from pathlib import Path

import pytest

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.settings import FrontendConfig
from paceline.server.flags import read_flags
from paceline.server.openai.batch import read_requests
from paceline.server.settings import BatchConfig, ServerConfig

LINE = '{"custom_id": "é\u2028", "url": "/v1/completions", "body": {"prompt": "ž"}}\n'
TEMPLATE = "{% for m in messages %}\né{{ m.content }}\n{% endfor %}\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mé soubor"


def flags(path):
    return read_flags("serve", ["--config", str(path)], EngineConfig, FrontendConfig, ServerConfig)


@pytest.fixture(params=["batch", "config", "template"])
def sample(request, scripted_folder):
    """A clean file, its reader, and the right result."""

    def render(path):
        assets = Assets(EngineConfig(model=str(scripted_folder)), FrontendConfig(chat_template=str(path)))
        return assets.template.render([{"role": "user", "content": "hi"}])

    return {
        "batch": (
            f"{LINE} \n{LINE}",
            lambda path: [(line.custom_id, json.loads(bytes(line.body))) for line in read_requests(path)],
            [("é\u2028", {"prompt": "ž"})] * 2,
        ),
        "config": ("model: é\n\nseed: 3\n", lambda path: flags(path)[0], EngineConfig(model="é", seed=3)),
        "template": (TEMPLATE, render, "éhi\n"),
    }[request.param]


def test_a_byte_order_mark_and_any_line_ends_change_nothing(sample, path):
    text, read, wanted = sample
    for encoding in ("utf-8", "utf-8-sig"):
        for newline in ("\n", "\r\n", "\r"):
            path.write_text(text, encoding, newline=newline)
            assert read(path) == wanted


def test_other_encodings_and_missing_files_are_named(sample, path):
    text, read, _ = sample
    with pytest.raises(ConfigError, match="mé soubor cannot be read: No such file"):
        read(path)
    for data in (text.encode("utf-16"), text.encode("cp1252", "ignore"), ascii(text).encode("utf-16-le")):
        path.write_bytes(data)
        with pytest.raises(ConfigError, match="mé soubor must be saved as UTF-8"):
            read(path)


def test_text_in_a_config_file_stays_as_it_is_written(path):
    path.write_text(
        "model: 1.10\napi-key: 0123\n--revision: 1234567\nserved-model-name: [no, 2024-01-02]\n"
        "no-enable-prefix-caching: 'false'\nhf-overrides: {a: 1}\ntokenizer: null"
    )
    engine, frontend, server = flags(path)
    assert engine == EngineConfig(model="1.10", revision="1234567", hf_overrides={"a": 1})
    assert (server.api_key, server.served_model_name) == (["0123"], ["no", "2024-01-02"])
    assert frontend.tokenizer is None


@pytest.mark.parametrize("nothing", ["[]", "false", "null"])
def test_an_empty_setting_in_a_config_file_is_unset(path, monkeypatch, nothing):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    names = ("api-key", "served-model-name", "allowed-methods", "quantization", "max-model-len")
    path.write_text("model: m\n" + "".join(f"{name}: {nothing}\n" for name in names))
    engine, _, server = flags(path)
    assert (engine, server) == (EngineConfig(model="m"), ServerConfig(api_key=["secret"]))


@pytest.mark.parametrize(
    "value",
    ["*SECRET", "!SECRET", "SECRET: x", "#SECRET", "&SECRET", "{a: SECRET}", "!SECRET'x", "!!int SECRET"],
)
@pytest.mark.parametrize("name", ["api-key", "hf-token"])
def test_a_secret_that_yaml_misreads_is_refused_and_not_shown(path, name, value):
    path.write_text(f"model: m\n{name}: {value}\n")
    with pytest.raises(ConfigError, match=f"not valid YAML|{name}") as raised:
        flags(path)
    assert "SECRET" not in str(raised.value)


def test_a_config_file_may_have_dotted_keys(path):
    path.write_text("model: m\nhf-overrides.a-b.c: false\nhf-overrides: {d: 1}\nhf-overrides.e: 1K")
    assert flags(path)[0].hf_overrides == {"a-b": {"c": False}, "d": 1, "e": 1024}


def test_batch_files_with_byte_order_marks_may_be_joined(path):
    path.write_bytes(LINE.encode("utf-8-sig") * 2)
    assert len(read_requests(path)) == 2


def test_a_batch_is_not_at_a_url():
    with pytest.raises(ConfigError, match="not URLs"):
        BatchConfig(input_file="in.jsonl", output_file="http://127.0.0.1/out.jsonl")


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (flags, "model: m\nmax-num-seqs: 1\nmax_num_seqs: 2", "sets max_num_seqs more than once"),
        (flags, "model: m\n\tport: 1", "not valid YAML"),
        (flags, "--model m", "must map flags to values"),
        (flags, "model: m\nPort: 1", "--Port is not supported"),
        (flags, "model: m\nhf-token: true", "hf-token needs a value"),
        (read_requests, "\n", "holds no requests"),
        (read_requests, "My requests\n" + LINE, "line 1 must be one request"),
        (read_requests, json.dumps([json.loads(LINE)], indent=1), "line 1 must be one request"),
        (read_requests, LINE + LINE.replace("url", "URL"), "line 2 .* field `url`"),
    ],
    ids=range(9),
)
def test_what_is_unclear_is_refused_with_its_cause(path, read, text, cause):
    path.write_text(text, "utf-8")
    with pytest.raises(ConfigError, match=cause):
        read(path)


def test_a_template_may_be_in_a_json_file_but_not_be_empty(scripted_folder, tmp_path):
    def load(path: Path):
        return Assets(EngineConfig(model=str(scripted_folder)), FrontendConfig(chat_template=str(path)))

    (stored := tmp_path / "t.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert load(stored).template.render([{"role": "user", "content": "hi"}]) == "éhi\n"
    (empty := tmp_path / "t.jinja").touch()
    with pytest.raises(ConfigError, match="holds no Jinja template"):
        load(empty)
