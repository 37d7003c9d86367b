"""Serves the application with uvicorn."""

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
    app: Any = App(service)
    if config.allowed_origins:
        from starlette.middleware.cors import CORSMiddleware

        app = CORSMiddleware(
            app,
            config.allowed_origins,
            config.allowed_methods,
            config.allowed_headers,
            config.allow_credentials,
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
            backlog=BACKLOG,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they close it first
            timeout_graceful_shutdown=config.shutdown_timeout,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
            ssl_ca_certs=config.ssl_ca_certs,
            ssl_cert_reqs=config.ssl_cert_reqs,
        )
    )


def listen(host: str, port: int, count: int) -> list[socket.socket]:
    """A socket for each front end. They share the port, and the kernel deals connections among them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Without sharing first, or a second server would quietly take half of another's requests.
        with socket.create_server((host, port), family=family) as alone:
            address = (host, alone.getsockname()[1])
        return [
            socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=count > 1)
            for _ in range(count)
        ]
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}") from None


def check_tls(config: ServerConfig) -> None:
    """uvicorn would find a bad file only once the model has loaded."""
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
