"""What happens around every call: authentication, parsing, its status and its log line."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from headrace.server.refusal import Refusal, invalid
from headrace.server.requests.gate import MAX_LABEL_BYTES
from headrace.server.rpc.calls import SERVICE, Call, Calls
from headrace.server.rpc.parsing import Encoded, check_request
from headrace.server.rpc.security import BearerTokens

log = logging.getLogger(__name__)

_LOGGED_HEADERS = {"x-request-id": "x_request_id", "traceparent": "traceparent"}
# A caller whose deadline passes cancels the call, often just before our own clock says so.
_DEADLINE_SLACK_S = 0.05

Method = Callable[[Encoded[Any], Call], Awaitable[Message | None]]
Observer = Callable[[Call, StatusCode, Mapping[str, str | float]], None]


class Dispatcher:
    """Serves methods, and tells `observers` how each call ended."""

    def __init__(
        self, calls: Calls, tokens: BearerTokens | None, observers: list[Observer]
    ) -> None:
        self._calls = calls
        self._tokens = tokens
        self._observers = observers
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)

    def add_to(
        self, server: grpc.aio.Server, service: ServiceDescriptor, methods: Mapping[str, Method]
    ) -> None:
        # A handler for a stream of requests starts when the headers come. So a drain or an Abort
        # knows of a call whose request is still on its way.
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        handlers: dict[str, Any] = {}
        for method in (service.methods_by_name[name] for name in methods):
            handler = self._handler(method, methods[method.name])
            handlers[method.name] = (stream if method.server_streaming else unary)(handler)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )

    def _handler(self, described: MethodDescriptor, method: Method) -> Callable[..., Any]:
        request_type = GetMessageClass(described.input_type)
        # vLLM's service has its own answer to what it does not know.
        check = check_request if described.containing_service is SERVICE else Encoded.parse

        async def handle(_: object, context: "grpc.aio.ServicerContext[Any, Any]") -> bytes | None:
            call = Call(self._calls, described, context)
            # It gets bytes, so that a stranger's are never parsed and bad ones get a clear status.
            if (data := await call.read()) is None:
                await call.refuse(invalid("the call has no request"))
            refusal = None
            try:
                if self._tokens:
                    self._tokens.check(call.headers.get("authorization", ""))
                check(request := Encoded(request_type, data))
                response = await method(request, call)
            except Refusal as error:
                refusal = error.with_traceback(None)  # its frames may hold the parsed request
            except (asyncio.CancelledError, grpc.aio.InternalError):  # the latter from a write
                if not call.interruption:
                    late = call.expires_within(_DEADLINE_SLACK_S)
                    code = StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED
                    self._record(call, code)
                    raise asyncio.CancelledError from None
                refusal = call.interruption
            except Exception:
                log.exception("a call failed", extra={"id": call.id})
                refusal = Refusal(StatusCode.INTERNAL, f"see call {call.id} in the server's log")
            finally:
                call.close()
            if refusal:
                call.fields["error"] = refusal.reason
                self._record(call, refusal.code)
                await call.refuse(refusal)
            self._record(call, StatusCode.OK)
            await call.succeed()
            return None if response is None else response.SerializeToString()

        return handle

    def _record(self, call: Call, code: StatusCode) -> None:
        line: dict[str, str | float] = {"id": call.id, "method": call.method, "status": code.name}
        line["duration_s"] = round(time.monotonic() - call.arrived_at, 6)
        for header, field in _LOGGED_HEADERS.items():
            if header in call.headers:
                line[field] = call.headers[header][:MAX_LABEL_BYTES]
        line |= call.fields
        polled = call.method.startswith(("Get", "Health"))  # by balancers and start-up scripts
        log.log(logging.DEBUG if polled else logging.INFO, "call", extra=line)
        for observer in self._observers:
            observer(call, code, line)


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller hangs up while its answer or its status is being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
