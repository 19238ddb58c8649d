"""An OpenTelemetry span for each call. Imported only if a collector is configured."""

import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_EXPORT_TIMEOUT_S = 5
# The fields of a call's log line that go into its span, by their names there.
_ATTRIBUTES = {
    "id": "headrace.id",
    "request_id": "headrace.request_id",
    "x_request_id": "headrace.x_request_id",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "headrace.cached_tokens",
    "finish_reason": "headrace.finish_reason",
    "queue_s": "headrace.queue_s",
    "first_token_s": "headrace.first_token_s",
}


class Tracer:
    def __init__(self, endpoint: str, model_name: str) -> None:
        # The detector comes last, so that OTEL_SERVICE_NAME wins.
        resource = Resource.create({"service.name": "headrace"})
        self._provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("headrace")
        self._model_name = model_name

    def record(
        self, name: str, headers: Mapping[str, str], line: Mapping[str, Any], **attributes: Any
    ) -> None:
        """Makes a span of the log line of a call that has just ended, so no answer waits for it."""
        attributes["gen_ai.request.model"] = line.get("adapter", self._model_name)
        attributes |= {key: line[field] for field, key in _ATTRIBUTES.items() if field in line}
        span = self._tracer.start_span(
            name,
            context=TraceContextTextMapPropagator().extract(headers),
            kind=SpanKind.SERVER,
            start_time=time.time_ns() - int(line["duration_s"] * 1e9),
            attributes=attributes,
        )
        if line["status"] != "OK":
            span.set_status(StatusCode.ERROR, line["status"])
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
