"""Reads a request's body, within bounds on its size, its time, and all bodies together."""

import asyncio
import zlib
from http import HTTPStatus

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from headrace.server.http.errors import HttpRefusal
from headrace.server.refusal import invalid, overloaded
from headrace.server.requests.lanes import MAX_LANE_BYTES, Lanes

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Uploads:
    def __init__(self, most_bytes: int, timeout_s: float) -> None:
        self._most_bytes = most_bytes
        self._timeout_s = timeout_s
        self._held_bytes = 0  # of the bodies that are still on their way

    async def read(self, request: web.BaseRequest, lanes: Lanes) -> bytes:
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            reason = "Content-Encoding may be gzip or deflate, but not"
            raise HttpRefusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, reason, quote=encoding)
        self._check_size(request.content_length or 0)
        expects = request.headers.get("Expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        data = await self._receive(request)
        if encoding == "identity":
            return data
        return await lanes.call(lambda: self._inflate(data), len(data))

    async def _receive(self, request: web.BaseRequest) -> bytes:
        body = bytearray()
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(self._timeout_s):
                    piece = await request.content.readany()
                body += piece
                self._held_bytes += len(piece)
                self._check_size(len(body))
                # A body that comes at once is never held, so stalled ones cannot keep it out.
                is_held = not request.content.at_eof()
                if is_held and self._held_bytes > max(MAX_LANE_BYTES, self._most_bytes):
                    raise overloaded("too many large requests are arriving at once")
        except TimeoutError:
            reason = f"the caller has sent nothing for {self._timeout_s:g} s"
            raise HttpRefusal(HTTPStatus.REQUEST_TIMEOUT, reason) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise invalid("the body's chunks or its length are malformed") from None
        finally:
            self._held_bytes -= len(body)
        return bytes(body)

    def _inflate(self, data: bytes) -> bytes:
        """aiohttp would do this on the event loop, and go on with it after a refusal."""
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            body = inflater.decompress(data, self._most_bytes + 1)
        except zlib.error as error:
            raise invalid(f"the body cannot be decompressed: {error}") from None
        self._check_size(len(body))
        if not inflater.eof or inflater.unused_data:
            raise invalid("the body cannot be decompressed: it is not one whole stream")
        return body

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            reason = f"the body has more than {self._most_bytes} bytes (--max-request-bytes)"
            raise HttpRefusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
