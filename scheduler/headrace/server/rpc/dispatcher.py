"""What happens around every call: authentication, parsing, its status and its log line."""

import asyncio
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from headrace.server.refusal import Refusal, Status, invalid
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.lanes import Encoded
from headrace.server.rpc.calls import GRPC_CODES, SERVICE, Call, Calls, Context
from headrace.server.rpc.orca import LoadReporter
from headrace.server.rpc.parsing import check_request
from headrace.server.rpc.security import BearerTokens

if TYPE_CHECKING:
    from headrace.server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

# A caller whose deadline passes cancels the call, often just before our own clock says so.
_DEADLINE_SLACK_S = 0.05


class Servicer(Protocol):
    """Has `async def Name(request: Encoded, call: Call)` for each RPC that it implements."""

    descriptor: ServiceDescriptor
    generating: tuple[str, ...]  # the RPCs that ask the model for an answer


class Dispatcher:
    def __init__(self, frontend: Frontend, calls: Calls, tracer: "Tracer | None") -> None:
        token_file = frontend.settings.token_file
        self._tokens = None if token_file is None else BearerTokens(token_file)
        self._frontend = frontend
        self._calls = calls
        self._tracer = tracer
        self._load_reporter = LoadReporter()
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_no_hang_up)

    def handlers(self, servicer: Servicer) -> grpc.GenericRpcHandler:
        # A handler for a stream of requests starts when the headers come. So a drain or an Abort
        # knows of a call whose request is still on its way.
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        handlers: dict[str, Any] = {
            rpc.name: (stream if rpc.server_streaming else unary)(self._handler(servicer, rpc))
            for rpc in servicer.descriptor.methods
            if hasattr(servicer, rpc.name)
        }
        return grpc.method_handlers_generic_handler(servicer.descriptor.full_name, handlers)

    def _handler(self, servicer: Servicer, rpc: MethodDescriptor) -> Callable[..., Any]:
        method, request_type = getattr(servicer, rpc.name), GetMessageClass(rpc.input_type)
        # vLLM's service refuses unknown fields itself, and with another status.
        allow_unknown = servicer.descriptor is not SERVICE

        async def serve(data: bytes, call: Call) -> Any:
            if self._tokens:
                self._tokens.check(call.headers.get("authorization", ""))
            check_request(request := Encoded(request_type, data), allow_unknown)
            try:
                return await method(request, call)
            finally:
                if call.generates and self._frontend.is_open:
                    call.trailers.append(self._load_reporter.trailer(self._frontend.load()))

        async def handle(_: object, context: Context) -> bytes | None:
            call = Call(self._calls, context, rpc.name, rpc.name in servicer.generating)
            # We parse the bytes ourselves: only after authentication, and with a clear status.
            if (data := await call.read()) is None:
                await call.refuse(invalid("the call has no request"))
            refusal = None
            try:
                response = await serve(data, call)
            except Refusal as error:
                refusal = error.with_traceback(None)  # its frames may hold the parsed request
            except (asyncio.CancelledError, grpc.aio.InternalError):  # the latter from a write
                if not call.interruption:
                    late = call.expires_within(_DEADLINE_SLACK_S)
                    self._record(rpc, call, Status.DEADLINE_EXCEEDED if late else Status.CANCELLED)
                    raise asyncio.CancelledError from None
                refusal = call.interruption
            except Exception:
                log.exception("a call failed", extra={"id": call.id})
                refusal = Refusal(Status.INTERNAL, f"see call {call.id} in the server's log")
            finally:
                call.close()
            if refusal:
                call.fields["error"] = refusal.reason
                self._record(rpc, call, refusal.status)
                await call.refuse(refusal)
            self._record(rpc, call, Status.OK)
            await call.succeed()
            return None if response is None else response.SerializeToString()

        return handle

    def _record(self, rpc: MethodDescriptor, call: Call, status: Status) -> None:
        polled = rpc.name.startswith(("Get", "Health"))  # by balancers and start-up scripts
        self._frontend.ledger.record_end(call, status, logging.DEBUG if polled else logging.INFO)
        if self._tracer:
            name = f"{rpc.containing_service.full_name}/{rpc.name}"
            own = {"rpc.system": "grpc", "rpc.grpc.status_code": GRPC_CODES[status].value[0]}
            self._tracer.record(name, call.headers, call.fields, **own)


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller hangs up while its answer or its status is being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
