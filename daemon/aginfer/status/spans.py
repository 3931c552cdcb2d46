"""Each turn's record as an OpenTelemetry span, if the standard variables ask for traces."""

import os
import threading
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Self

import msgspec
import structlog

from aginfer.proxy.journal import Entry, TurnRecord

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

log = structlog.get_logger()
_LAST_EXPORT_S = 2.0
_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_NOT_ATTRIBUTES = "event", "level", "timestamp", "trace_id"


def exporter_names() -> list[str]:
    """As the SDK's entry points have them. The SDK's own default, a collector on this host, is not taken for a wish."""
    variables = os.environ
    has_endpoint = variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or variables.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    protocol = variables.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variables.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = _OTLP_EXPORTERS.get(protocol or "http/protobuf", f"otlp over {protocol}")
    names = [name.strip() for name in (variables.get("OTEL_TRACES_EXPORTER") or "otlp" * bool(has_endpoint)).split(",")]
    is_disabled = variables.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return [otlp if name == "otlp" else name for name in names if name not in ("", "none") and not is_disabled]


class Spans:
    """A cluster may set the variables for every pod, so a daemon that cannot follow them says so, and serves."""

    def __init__(self) -> None:
        self._provider: TracerProvider | None = None

    def __enter__(self) -> Self:
        if names := exporter_names():
            try:
                self._provider = _provider_for(names)
            except (ImportError, LookupError, ValueError, OSError) as error:
                hint = "traces need the extra `otel`, and OTLP over http/protobuf or grpc"
                log.error("traces_not_exported", error=repr(error), hint=hint)
            else:
                self._tracer = self._provider.get_tracer("aginfer")
                log.info("exporting_traces", exporters=names)
        return self

    def __exit__(self, *_: object) -> None:
        """The SDK would go on trying a collector that is down."""
        if self._provider:
            (last := threading.Thread(target=self._provider.shutdown, daemon=True)).start()
            last.join(_LAST_EXPORT_S)

    def add(self, record: TurnRecord, entry: Entry) -> None:
        """The span is made once the turn has ended, so an open turn costs nothing. The record gains its trace's id."""
        if self._provider is None:
            return
        from opentelemetry import propagate, trace

        def time_ns(after_s: float) -> int:
            return round(record.timestamp.timestamp() * 1e6) * 1000 + round(after_s * 1e9)

        parent, name = propagate.extract(entry.headers), f"turn {record.route}"
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=time_ns(0))
        record.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        if span.is_recording():
            span.set_attributes(_attributes(record))
            turn = entry.turn
            for event, at in (("admitted", turn.admitted_at), ("first_token", turn.first_token_at)) if turn else ():
                if at is not None:
                    span.add_event(event, timestamp=time_ns(at - entry.received_at))
            if record.outcome in ("failed", "refused"):
                span.set_status(trace.StatusCode.ERROR, record.cause)
        span.end(time_ns(record.duration_s))


def _provider_for(names: list[str]) -> "TracerProvider":
    # This loads what OTEL_PROPAGATORS names, and fails if one of those is not installed.
    import opentelemetry.propagate  # noqa: F401
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporters = [entry_points(group="opentelemetry_traces_exporter")[name].load()() for name in names]
    resource = Resource.create({"service.name": "aginfer"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _attributes(record: TurnRecord) -> dict[str, Any]:
    """The record's fields, and the two that tools for LLM traces look for."""
    found = {"gen_ai.usage.input_tokens": record.prompt_tokens, "gen_ai.usage.output_tokens": record.output_tokens}
    for name, value in msgspec.to_builtins(record).items():
        if isinstance(value, dict):
            found |= {f"aginfer.{name}.{part}": amount for part, amount in value.items()}
        elif name not in _NOT_ATTRIBUTES:
            found[f"aginfer.{name}"] = value
    return {name: value for name, value in found.items() if value is not None}
