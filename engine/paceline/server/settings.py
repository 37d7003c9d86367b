"""The settings of `serve` and `run-batch`."""

# ruff: noqa: RUF009 (`option` makes a field)

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from paceline.config import ConfigError
from paceline.frontend.settings import option


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    host: str = option("127.0.0.1", "address to listen on")
    port: int = option(8000, "port to listen on; 0 picks a free one")
    root_path: str | None = option(None, "the prefix under which a reverse proxy serves the routes")
    served_model_name: list[str] = option([], "the model's names in the API (default: MODEL)")
    skip_model_name_validation: bool = option(False, "serve the base model under any name")
    api_key: list[str] = option([], "keys, one of which every request must carry (or set VLLM_API_KEY)")
    api_key_file: str | None = option(
        None,
        "a file of keys, one a line, used if there is no --api-key; created with a random key if missing",
    )
    api_server_count: int | None = option(
        None, "front-end processes (default: up to 4 for each GPU replica, else 1)"
    )
    data_parallel_routing: Literal["prefix", "round_robin"] = option(
        "prefix", "how a replica is chosen: by load and cached prefix, or in turn"
    )
    allowed_origins: list[str] = option([], "origins that browsers may call from (default: none)")
    allowed_hosts: list[str] = option(
        [], "public host names under which a server with no key answers any GET"
    )
    allowed_methods: list[str] = option(["*"], "methods that those origins may use")
    allowed_headers: list[str] = option(["*"], "headers that those origins may send")
    allow_credentials: bool = option(False, "let those origins send credentials")
    ssl_certfile: str | None = option(None, "certificate for TLS")
    ssl_keyfile: str | None = option(None, "private key for TLS")
    ssl_ca_certs: str | None = option(None, "authorities that sign clients' certificates")
    ssl_cert_reqs: int = option(0, "clients' certificates: 0 unused, 1 optional, 2 required")
    download_dir: str | None = option(
        None, "where downloaded models are kept (default: Hugging Face's cache)"
    )
    hf_token: str | None = option(None, "token for Hugging Face (default: $HF_TOKEN)")
    max_body_bytes: int = option(16 * 2**20, "the largest request body")
    max_upload_bytes: int | None = option(None, "the largest audio upload (default: --max-body-bytes)")
    max_audio_seconds: int = option(1800, "the longest recording")
    max_open_sequences: int = option(65536, "running and waiting sequences, past which a request gets a 429")
    response_store_bytes: int = option(256 * 2**20, "memory for stored responses; 0 stores none")
    response_store_seconds: int = option(3600, "seconds for which a stored response can be used")
    shutdown_timeout: int = option(30, "seconds that open requests get to finish after SIGTERM")
    # Longer than clients keep an idle connection, so that they close it first.
    http_timeout_keep_alive: int = option(75, "seconds that an idle connection stays open")
    disable_fastapi_docs: bool = option(False, "do not serve /openapi.json")
    exclude_tools_when_tool_choice_none: bool = option(
        False, 'leave tools out of the prompt when tool_choice is "none"'
    )
    return_tokens_as_token_ids: bool = option(False, "name tokens in log-probabilities as token_id:N")
    trust_request_chat_template: bool = option(False, "let a request bring its own chat template")
    allow_runtime_lora_updating: bool = option(
        False, "let requests load and unload adapters (or set VLLM_ALLOW_RUNTIME_LORA_UPDATING)"
    )
    enable_scale_out: bool = option(False, "serve /inference/v1/generate, which takes and returns token ids")
    tokens_only: bool = option(False, "the same, with --skip-tokenizer-init")
    server_dev_mode: bool = option(
        False, "serve the routes that pause, sleep and update weights (or set VLLM_SERVER_DEV_MODE)"
    )
    enable_force_include_usage: bool = option(False, "end every stream with its usage")
    enable_log_requests: bool = option(False, "log a line for each request")
    disable_uvicorn_access_log: bool = option(False, "with --enable-log-requests, log only POST requests")
    disable_access_log_for_endpoints: str | None = option(None, "paths not to log, such as /health,/metrics")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] | None = option(
        None, "the level of the HTTP server's log, whose request lines are info"
    )
    logging_level: Literal["CRITICAL", "ERROR", "WARNING", "INFO", "DEBUG"] = option(
        "INFO", "the level of paceline's own log"
    )
    log_error_stack: bool = option(False, "log the traceback of every error response")
    log_stats_interval: float = option(10.0, "seconds between two lines of statistics")
    disable_log_stats: bool = option(False, "log no periodic line of statistics")
    otlp_traces_endpoint: str | None = option(None, "where to send OpenTelemetry traces")
    profiler_config: dict[str, Any] = option({}, '{"torch_profiler_dir": DIR} enables /start_profile')

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "port": (0, 65535),
            "api_server_count": (1, 64),
            "ssl_cert_reqs": (0, 2),
            "max_body_bytes": (1, 2**40),
            "max_upload_bytes": (1, 2**40),
            "http_timeout_keep_alive": (0, 2**31),
            "log_stats_interval": (0.001, 2**31),
            "max_audio_seconds": (1, 86400),
            "max_open_sequences": (1, 2**40),
            "response_store_bytes": (0, 2**40),
            "response_store_seconds": (1, 2**31),
            "shutdown_timeout": (0, 86400),
        }
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise ConfigError(f"{name} must be from {low} to {high}, not {value}")
        if not all(self.api_key):
            raise ConfigError("api_key must not be empty")
        if not self.ssl_certfile and (self.ssl_keyfile or self.ssl_ca_certs or self.ssl_cert_reqs):
            raise ConfigError("ssl_certfile is needed beside the other TLS settings")
        if self.profiler_config and not isinstance(self.profiler_dir, str):
            raise ConfigError("profiler_config needs a torch_profiler_dir")

    @property
    def path_prefix(self) -> str:
        """`root_path` with a slash before it and none after, or the empty string."""
        return f"/{(self.root_path or '').strip('/')}".rstrip("/")

    @property
    def profiler_dir(self) -> str | None:
        return self.profiler_config.get("torch_profiler_dir")


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    input_file: str = option("", "a file of requests, one JSON object a line (-i)")
    output_file: str = option("", "where the replies go, in the same order (-o)")

    def __post_init__(self) -> None:
        if not (self.input_file and self.output_file):
            raise ConfigError("run-batch needs --input-file and --output-file")
        for name in (self.input_file, self.output_file):
            if name.startswith(("http://", "https://")):
                raise ConfigError("run-batch reads and writes files, not URLs")
        if Path(self.input_file).resolve() == Path(self.output_file).resolve():
            raise ConfigError("--output-file would overwrite --input-file")
