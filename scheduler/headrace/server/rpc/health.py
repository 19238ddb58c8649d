"""The standard gRPC health service. The stock one starts as SERVING, and its Watch never ends."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from headrace.server.rpc.calls import SERVICE

_SERVICES = ("", SERVICE.full_name)


class Health:
    def __init__(self) -> None:
        self.is_open = False  # it has loaded, and is not draining
        self._has_weights = True  # and is awake
        self._closed = False
        self._changed = asyncio.Event()

    @property
    def serving(self) -> bool:
        return self.is_open and self._has_weights

    def set_serving(self, serving: bool) -> None:
        self.is_open = serving
        self._announce()

    def set_has_weights(self, has_weights: bool) -> None:
        self._has_weights = has_weights
        self._announce()

    def close(self) -> None:
        """Ends every Watch, which would hold up a graceful stop."""
        self._closed = True
        self.set_serving(False)

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        response = self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(StatusCode.NOT_FOUND, f"the only service is {SERVICE.full_name}")
        return response

    async def List(self, request: Any, context: Any) -> Any:
        statuses = {service: self._status(service) for service in _SERVICES}
        return health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]

    async def Watch(
        self, request: HealthCheckRequest, context: Any
    ) -> AsyncIterator[HealthCheckResponse]:
        sent = None
        while True:
            if (response := self._status(request.service)) != sent:
                sent = response
                yield response
            elif self._closed:
                return
            else:
                await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def _status(self, service: str) -> HealthCheckResponse:
        if service not in _SERVICES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(status="SERVING" if self.serving else "NOT_SERVING")
