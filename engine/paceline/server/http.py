"""Serves the application with uvicorn."""

import logging
import socket
import ssl
from typing import Any

import uvicorn

from paceline.config import ConfigError
from paceline.server.app import App
from paceline.server.service import Service
from paceline.server.settings import ServerConfig

BACKLOG = 8192


def http_server(service: Service) -> uvicorn.Server:
    config = service.config
    _filter_access_log(config)
    app: Any = App(service)
    if config.allowed_origins:
        from starlette.middleware.cors import CORSMiddleware

        app = CORSMiddleware(
            app,
            allow_origins=config.allowed_origins,
            allow_methods=config.allowed_methods,
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
        )
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            access_log=config.enable_log_requests,
            log_level=config.uvicorn_log_level,
            backlog=BACKLOG,
            timeout_keep_alive=config.http_timeout_keep_alive,
            timeout_graceful_shutdown=config.shutdown_timeout,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            ssl_ca_certs=config.ssl_ca_certs,
            ssl_cert_reqs=config.ssl_cert_reqs,
        )
    )


def _filter_access_log(config: ServerConfig) -> None:
    unlogged_paths = {path.strip() for path in (config.disable_access_log_for_endpoints or "").split(",")}

    def should_log(record: Any) -> bool:
        _, method, target, *_ = record.args
        # vLLM logs its POSTs under --enable-log-requests even when the access log is off.
        if config.disable_uvicorn_access_log and method != "POST":
            return False
        return target.partition("?")[0] not in unlogged_paths

    logging.getLogger("uvicorn.access").filters = [should_log]


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    """Return a listening socket for each front end. They share the port, and the kernel balances them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Bind once without SO_REUSEPORT, or a second server would quietly take half of another's requests.
        with socket.create_server((host, port), family=family) as alone:
            address = (host, alone.getsockname()[1])
        return [
            socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=count > 1)
            for _ in range(count)
        ]
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def check_tls(config: ServerConfig) -> None:
    """Load the TLS files now, since uvicorn would find a bad one only after the model has loaded."""
    if not config.ssl_certfile:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile)
        if config.ssl_ca_certs:
            context.load_verify_locations(config.ssl_ca_certs)
    except OSError as error:
        files = ", ".join(filter(None, [config.ssl_certfile, config.ssl_keyfile, config.ssl_ca_certs]))
        raise ConfigError(f"the TLS files {files} cannot be loaded: {error}") from None
