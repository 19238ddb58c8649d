"""Takes each gRPC call to its method, and sends its status."""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from headrace.server.calls.supervisor import Supervisor
from headrace.server.refusal import invalid
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.lanes import Encoded
from headrace.server.rpc.calls import SERVICE, Call, Calls, Context
from headrace.server.rpc.orca import LoadReporter
from headrace.server.rpc.parsing import check_request


class Servicer(Protocol):
    """Has `async def Name(request: Encoded, call: Call)` for each RPC that it implements."""

    descriptor: ServiceDescriptor
    generating: tuple[str, ...]  # the RPCs that ask the model for an answer


class Dispatcher:
    def __init__(self, frontend: Frontend, calls: Calls, supervisor: Supervisor) -> None:
        self._frontend = frontend
        self._calls = calls
        self._supervisor = supervisor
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
        allow_unknown = servicer.descriptor.file.package != SERVICE.file.package

        async def serve(data: bytes, call: Call) -> Any:
            self._supervisor.authenticate(call.headers.get("authorization", ""))
            check_request(request := Encoded(request_type, data), allow_unknown)
            try:
                return await method(request, call)
            finally:
                if call.generates and self._frontend.is_open:
                    call.trailers.append(self._load_reporter.trailer(self._frontend.load()))

        async def handle(_: object, context: Context) -> bytes | None:
            call = Call(self._calls, context, rpc, rpc.name in servicer.generating)
            # We parse the bytes ourselves: only after authentication, and with a clear status.
            if (data := await call.read()) is None:
                await call.refuse(invalid("the call has no request"))
            with self._supervisor.watching(call):
                response = await serve(data, call)
            if call.refusal:
                await call.refuse(call.refusal)
            await call.succeed()
            return None if response is None else response.SerializeToString()

        return handle


def _is_no_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller hangs up while its answer or its status is being sent."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
