"""The methods of AdminService."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from headrace.server.refusal import Refusal, Status, invalid
from headrace.server.requests.control import Control, Mode
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.gate import MAX_LABEL_BYTES
from headrace.server.requests.lanes import Encoded
from headrace.server.requests.manifest import Manifest, Spool
from headrace.server.rpc.calls import Call
from headrace.server.rpc.parsing import check_request
from headrace.v1 import admin_pb2 as api
from headrace.wire.weights import Folder, WeightsSource


class AdminService:
    descriptor = api.DESCRIPTOR.services_by_name["AdminService"]
    generating: tuple[str, ...] = ()

    def __init__(self, frontend: Frontend, control: Control) -> None:
        self._frontend, self._control = frontend, control

    async def GetStatus(self, request: object, call: Call) -> api.ServerStatus:
        self._frontend.check_open()
        return self._status()

    async def Pause(self, request: Encoded[api.PauseRequest], call: Call) -> api.ServerStatus:
        mode = _mode(request.parse().mode)
        async with self._turn():
            await self._control.pause(mode)
        return self._status()

    async def Resume(self, request: object, call: Call) -> api.ServerStatus:
        async with self._turn():
            self._control.resume()
        return self._status()

    async def ResetPrefixCache(self, request: object, call: Call) -> api.ServerStatus:
        async with self._turn():
            await self._control.reset_cache()
        return self._status()

    async def UpdateWeights(
        self, request: Encoded[api.UpdateWeightsRequest], call: Call
    ) -> api.ServerStatus:
        asked = request.parse()
        version, mode = _version(asked.version), _mode(asked.mode)
        async with self._turn():
            await self._update(Folder(await _folder(asked.folder)), version, mode)
        return self._status(call)

    async def StreamWeights(
        self, request: Encoded[api.StreamWeightsRequest], call: Call
    ) -> api.ServerStatus:
        message: api.StreamWeightsRequest | None = (first := request.parse())
        version, mode = _version(first.version), _mode(first.mode)
        manifest, control = Manifest(first.gpu_uuid), self._control
        async with self._turn():
            while message is not None:
                manifest.extend(message.tensors)
                if message.data:
                    break
                message = await self._next(call)
            if manifest.gpu_uuid:
                if message is not None:
                    raise invalid("a stream with gpu_uuid takes no data")
                await self._update(manifest.shared(), version, mode)
            else:
                async with _spooling(manifest) as spool:
                    await control.check(spool.source)
                    with control.updating():
                        await self._receive(message, spool, call)
                        await control.fill(spool.source, version, mode)
        return self._status(call)

    async def Sleep(self, request: Encoded[api.SleepRequest], call: Call) -> api.ServerStatus:
        mode = _mode((asked := request.parse()).mode)
        async with self._turn():
            await self._control.sleep(mode, keep_weights=not asked.discard_weights)
        return self._status()

    async def Wake(self, request: object, call: Call) -> api.ServerStatus:
        async with self._turn():
            await self._control.wake()
        return self._status()

    async def LoadAdapter(
        self, request: Encoded[api.LoadAdapterRequest], call: Call
    ) -> api.ServerStatus:
        asked = request.parse()
        async with self._turn():
            await self._frontend.adapters.load(asked.name, asked.folder)
        return self._status()

    async def UnloadAdapter(
        self, request: Encoded[api.UnloadAdapterRequest], call: Call
    ) -> api.ServerStatus:
        async with self._turn():
            await self._frontend.adapters.unload(request.parse().name)
        return self._status()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        self._frontend.check_open()
        async with self._control.turn():
            yield

    async def _update(self, source: WeightsSource, version: str, mode: Mode) -> None:
        await self._control.check(source)
        with self._control.updating():
            await self._control.fill(source, version, mode)

    async def _receive(
        self, message: api.StreamWeightsRequest | None, spool: Spool, call: Call
    ) -> None:
        while message is not None:
            await asyncio.to_thread(spool.write, message.data)
            if (message := await self._next(call)) is not None and message.tensors:
                raise invalid("the whole manifest must come before the data")
        if spool.missing_bytes:
            raise invalid(f"the stream ended {spool.missing_bytes} bytes short of its manifest")

    async def _next(self, call: Call) -> api.StreamWeightsRequest | None:
        """A caller that stalls must not hold up every other admin call."""
        limit_s = self._frontend.settings.write_timeout_s
        try:
            async with asyncio.timeout(limit_s):
                data = await call.context.read()
        except TimeoutError:
            reason = f"the caller has sent nothing for {limit_s:g} s"
            raise Refusal(Status.DEADLINE_EXCEEDED, reason) from None
        if not isinstance(data, bytes):
            return None
        check_request(request := Encoded(api.StreamWeightsRequest, data))
        message = request.parse()
        if message.version or message.mode or message.gpu_uuid:
            raise invalid("only the first message may set version, mode and gpu_uuid")
        return message

    def _status(self, logged_in: Call | None = None) -> api.ServerStatus:
        version = self._control.weights_version
        if logged_in:
            logged_in.fields["weights_version"] = version
        return api.ServerStatus(
            state=self._control.state,
            weights_version=version,
            max_request_bytes=self._frontend.settings.max_request_bytes,
        )


@contextlib.asynccontextmanager
async def _spooling(manifest: Manifest) -> AsyncIterator[Spool]:
    spool = await asyncio.to_thread(Spool, manifest)
    try:
        yield spool
    finally:  # freeing gigabytes takes long, and nobody needs to wait for it
        asyncio.get_running_loop().run_in_executor(None, spool.close)


def _mode(mode: Mode) -> Mode:
    if mode not in api.PauseMode.values():
        raise invalid(f"this server does not know mode {mode}")
    return mode


def _version(version: str) -> str:
    if len(version.encode()) > MAX_LABEL_BYTES or not version.isprintable():
        raise invalid(f"version must be at most {MAX_LABEL_BYTES} printable bytes")
    return version


async def _folder(path: str) -> str:
    if not path:
        raise invalid("folder is required")
    if not await asyncio.to_thread(os.path.isdir, path):
        raise Refusal(Status.NOT_FOUND, "the server's machine has no such folder", quote=path)
    return path
