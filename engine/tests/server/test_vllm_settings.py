"""vLLM's flags and environment variables do what they do there, or stop the start."""

import logging
import shlex

import pytest

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.settings import FrontendConfig
from paceline.server.flags import read_flags
from paceline.server.settings import ServerConfig


def read(line):
    """Return every setting by name."""
    each = read_flags("serve", shlex.split(line), EngineConfig, FrontendConfig, ServerConfig)
    return {name: value for settings in each for name, value in vars(settings).items()}


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--quantization None", "quantization", None),
        ("--max-num-seqs None", "max_num_seqs", None),
        ("--revision ''", "revision", None),
        ("--speculative-config None", "speculative_config", {}),
        ("--api-key None", "api_key", ["None"]),
        ("--load-format fastsafetensors", "load_format", "safetensors"),
        ("--load-format runai_streamer", "load_format", "safetensors"),
        ("--scheduling-policy fcfs", "scheduling_policy", "fcfs"),
        ("--long-prefill-token-threshold 2K", "long_prefill_token_threshold", 2048),
        ("--no-enable-chunked-prefill", "enable_chunked_prefill", False),
        ("--chat-template-content-format openai", "chat_template_content_format", "openai"),
    ],
)
def test_a_flag_reaches_its_setting(flags, name, value):
    assert read(f"m {flags}")[name] == value


@pytest.mark.parametrize(
    ("variable", "text", "name", "value"),
    [
        ("VLLM_BATCH_INVARIANT", "1", "batch_invariant", True),
        ("VLLM_BATCH_INVARIANT", "0", "batch_invariant", False),
        ("VLLM_API_KEY", '["k"]', "api_key", ['["k"]']),
        ("VLLM_CPU_KVCACHE_SPACE", "40", "cpu_kvcache_space", 40),
        ("VLLM_CPU_KVCACHE_SPACE", "0", "cpu_kvcache_space", None),
        ("VLLM_MAX_AUDIO_CLIP_FILESIZE_MB", "100", "max_upload_bytes", 100 * 2**20),
        ("VLLM_MEDIA_URL_ALLOW_REDIRECTS", "0", "media_url_allow_redirects", False),
        ("VLLM_LOGGING_LEVEL", "debug", "logging_level", "DEBUG"),
    ],
)
def test_a_variable_reaches_its_setting(monkeypatch, variable, text, name, value):
    monkeypatch.setenv(variable, text)
    assert read("m")[name] == value


def test_a_flag_wins_over_a_variable(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "variable")
    assert read("m --api-key flag")["api_key"] == ["flag"]


@pytest.mark.parametrize(
    ("variable", "text"),
    [("VLLM_USE_MODELSCOPE", "True"), ("VLLM_MAX_N_SEQUENCES", "4"), ("VLLM_BATCH_INVARIANT", "maybe")],
)
def test_a_variable_that_cannot_be_followed_stops_the_start(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(ConfigError, match=variable):
        read("someone/model")


def test_modelscope_does_not_matter_for_a_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    assert read(str(tmp_path))["model"] == str(tmp_path)


def test_routes_answer_with_and_without_the_root_path(start_server):
    server, key = start_server(root_path="/llm/", api_key=["k"]), {"Authorization": "Bearer k"}
    assert [server.fetch(path, headers=key)[0] for path in ("/llm/v1/models", "/v1/models")] == [200, 200]
    assert [server.fetch(path)[0] for path in ("/llm/health", "/llm/v1/models")] == [200, 401]
    assert server.fetch("/llmv1/models", headers=key)[0] == 404
    assert server.fetch("/llm/openapi.json", headers=key)[1]["servers"] == [{"url": "/llm"}]


def test_a_stream_gathers_tokens_after_its_first(start_server):
    server = start_server(stream_interval=4)
    server.loop.step_seconds = 0.002
    texts = [chunk.choices[0].text for chunk in server.stream(max_tokens=14)]
    assert "".join(texts) == "abcdefghijklmn"
    assert len(texts) <= 5  # after 1, 5, 9, 13 and 14 tokens; a late reader gets fewer
    server.loop.stall_after = 1
    with server.client.completions.create(model="tiny", prompt="hi", stream=True) as stream:
        assert next(stream).choices[0].text == "a"


def test_the_description_can_be_turned_off(start_server):
    assert start_server(disable_fastapi_docs=True).fetch("/openapi.json")[0] == 404


def test_any_model_name_may_be_accepted(start_server, monkeypatch):
    monkeypatch.setenv("VLLM_SKIP_MODEL_NAME_VALIDATION", "1")
    status, body, _ = start_server().fetch("/v1/completions", {"model": "other", "prompt": "hi"})
    assert (status, body.get("model")) == (200, "tiny")


def test_language_model_only_takes_no_media():
    _, frontend = read_flags("serve", ["--language-model-only", "m"], EngineConfig, FrontendConfig)
    assert (frontend.max_images, frontend.accepts_audio) == (0, False)


@pytest.mark.parametrize(
    ("options", "logged"),
    [
        ({"disable_access_log_for_endpoints": "/health,/metrics"}, ["/version", "/tokenize"]),
        ({"disable_uvicorn_access_log": True}, ["/tokenize"]),
    ],
)
def test_the_request_log_leaves_out_what_it_is_told_to(start_server, caplog, monkeypatch, options, logged):
    monkeypatch.setattr(
        logging.getLogger("uvicorn.access"), "propagate", True
    )  # a server with no log unset it
    with caplog.at_level(logging.INFO, "uvicorn.access"):
        server = start_server(enable_log_requests=True, **options)
        for path, body in [("/health?probe", None), ("/version", None), ("/tokenize", {"prompt": "a"})]:
            server.fetch(path, body)
    assert {record.args[2] for record in caplog.records if record.name == "uvicorn.access"} == set(logged)
