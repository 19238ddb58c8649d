"""What happens around every call: authentication, its status, its log line and its span."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.server.calls.call import BaseCall
from headrace.server.calls.security import BearerTokens
from headrace.server.refusal import Refusal, Status
from headrace.server.requests.accounting import Ledger

if TYPE_CHECKING:
    from headrace.server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

# A caller whose deadline passes cancels the call, often just before our own clock says so.
_DEADLINE_SLACK_S = 0.05


class Supervisor:
    def __init__(self, token_file: str | None, ledger: Ledger, tracer: "Tracer | None") -> None:
        self._tokens = None if token_file is None else BearerTokens(token_file)
        self._ledger = ledger
        self._tracer = tracer

    def authenticate(self, *authorizations: str) -> None:
        if self._tokens:
            self._tokens.check(*authorizations)

    @contextlib.contextmanager
    def watching(self, call: BaseCall) -> Iterator[None]:
        """Records how the block ends. A failure is left in `call.refusal`, for the transport to
        send. Only if the caller has gone is anything raised, and that is CancelledError.
        """
        try:
            yield
        except Refusal as error:
            call.refusal = error.with_traceback(None)  # its frames may hold the parsed request
        except (asyncio.CancelledError, call.hang_up):
            if not call.refusal:
                late = call.expires_within(_DEADLINE_SLACK_S)
                self._record(call, Status.DEADLINE_EXCEEDED if late else Status.CANCELLED)
                raise asyncio.CancelledError from None
        except Exception:
            log.exception("a call failed", extra={"id": call.id})
            call.refusal = Refusal(Status.INTERNAL, f"see call {call.id} in the server's log")
        finally:
            call.close()
        if call.refusal:
            call.fields["error"] = call.refusal.reason
        self._record(call, call.refusal.status if call.refusal else Status.OK)

    def _record(self, call: BaseCall, status: Status) -> None:
        self._ledger.record_end(call, status, logging.DEBUG if call.polled else logging.INFO)
        if self._tracer:
            name, own = call.span(status)
            self._tracer.record(name, call.headers, call.fields, **own)
