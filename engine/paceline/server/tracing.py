"""An OpenTelemetry span for each request, with vLLM's names. Needs the `tracing` extra."""

import os
from importlib import import_module
from time import monotonic, time_ns

from paceline.config import ConfigError
from paceline.frontend.output_processor import Sequence

_PROTOCOL = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "grpc")
if _PROTOCOL not in ("grpc", "http/protobuf"):
    raise ConfigError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or http/protobuf, not {_PROTOCOL}")
try:
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    _exporters = import_module(
        f"opentelemetry.exporter.otlp.proto.{_PROTOCOL.partition('/')[0]}.trace_exporter"
    )
except ImportError:
    raise ConfigError("otlp_traces_endpoint needs an extra: pip install 'paceline[tracing]'") from None


class Tracer:
    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        name = os.environ.get("OTEL_SERVICE_NAME", "paceline")
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(_exporters.OTLPSpanExporter(endpoint=endpoint)))
        self._tracer = self._provider.get_tracer("paceline")

    def record(self, request_id: str, headers: dict[bytes, bytes], sequences: list[Sequence]) -> None:
        """Export the span of a request that has just ended."""
        first, params = sequences[0], sequences[0].params
        elapsed = monotonic() - first.arrived_at
        attributes: dict[str, str | float] = {
            "gen_ai.response.model": self._model,
            "gen_ai.request.id": request_id,
            "gen_ai.request.n": params.n,
            "gen_ai.request.max_tokens": first.request.max_tokens,
            "gen_ai.request.temperature": params.temperature,
            "gen_ai.request.top_p": params.top_p,
            "gen_ai.usage.prompt_tokens": sum(
                each.request.num_prompt_tokens for each in sequences[:: params.n]
            ),
            "gen_ai.usage.completion_tokens": sum(len(each.token_ids) for each in sequences),
            "gen_ai.latency.e2e": elapsed,
        }
        if first.token_ids:
            attributes["gen_ai.latency.time_to_first_token"] = first.first_token_at - first.arrived_at
        if first.started.scheduled_at is not None:
            attributes["gen_ai.latency.time_in_queue"] = first.started.scheduled_at - first.queued_at
        carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
        parent, start = TraceContextTextMapPropagator().extract(carrier), time_ns() - int(elapsed * 1e9)
        self._tracer.start_span("llm_request", parent, SpanKind.SERVER, attributes, start_time=start).end()

    def close(self) -> None:
        self._provider.shutdown()
