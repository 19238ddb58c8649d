"""Checks that the worker can compile a grammar, by trying it in a process that may fail."""

import contextlib
import hashlib
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from msgspec import msgpack

from headrace.server.refusal import Refusal, Status, invalid, overloaded
from headrace.server.text.grammars import trial
from headrace.server.text.grammars.recent import Recent
from headrace.server.text.grammars.trial import COMPILE_CPU_S, Job, Verdict
from headrace.wire.framing import FrameReader
from headrace.wire.plan import Vocabulary

# A constraint and some tools, each within its own limit and with what escaping adds.
MAX_GRAMMAR_BYTES = 2 << 20
_CACHED_VERDICTS = 4096
_QUOTE_CHARS = 400
_PATIENCE_S = 60.0  # only a machine that is out of CPU time takes so long


class Checker:
    """Safe to call from any thread. Its waits do not hold the interpreter lock."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        """Raises ValueError if llguidance cannot read the vocabulary."""
        self.vocabulary = vocabulary
        self._verdicts = Recent[Verdict](_CACHED_VERDICTS)  # by digest
        self._process_lock = threading.Lock()
        self._start()

    def trial(self, grammar: str, field: str, schemas: dict[str, str]) -> Callable[[], None] | None:
        """The slow part of the check, or None if the grammar is known to be good.

        A Refusal names `field`, or if it can a place in one of `schemas`, which are by field.
        """
        if (size := len(grammar.encode())) > MAX_GRAMMAR_BYTES:
            raise invalid(f"{field} makes a grammar of {size} bytes: at most {MAX_GRAMMAR_BYTES}")
        job = msgpack.encode(Job(grammar, field, schemas))
        key = hashlib.sha256(job).digest()
        if verdict := self._verdicts.get(key):
            self._uphold(key, verdict)
            return None
        # By the time that it runs, another request may have had the same grammar tried.
        return lambda: self._uphold(key, self._verdicts.get(key) or self._try(job, field))

    def close(self) -> None:
        self._link.close()
        self._process.kill()
        self._process.wait()

    def _uphold(self, key: bytes, verdict: Verdict) -> None:
        self._verdicts.keep(key, verdict)
        if verdict.reason:
            raise invalid(verdict.reason, verdict.quote)

    def _start(self) -> None:
        """The process ends when the link does, so it cannot outlive the server."""
        self._link, far = socket.socketpair()
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", trial.__name__, str(far.fileno())],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # a panic would quote the caller's grammar
                pass_fds=[far.fileno()],
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(msgpack.encode(self.vocabulary))
        verdict = _last_verdict(self._link)
        if not verdict or verdict.reason:
            self.close()
            raise ValueError(verdict.reason if verdict else "the process that reads it has ended")

    def _try(self, job: bytes, field: str) -> Verdict:
        link, far = socket.socketpair()
        with link:
            link.settimeout(_PATIENCE_S)
            try:
                with far:
                    self._hand_over(far)
                link.sendall(job)
                link.shutdown(socket.SHUT_WR)
                verdict = _last_verdict(link)
            except OSError as error:
                raise overloaded(f"{field} could not be compiled now: {error}") from None
        if not verdict:
            limits = f"{COMPILE_CPU_S:g} s, or too much memory or stack"
            return Verdict(f"{field} is too complex: compiling it takes over {limits}")
        return Verdict(verdict.reason, verdict.quote[:_QUOTE_CHARS])

    def _hand_over(self, link: socket.socket) -> None:
        with self._process_lock:
            if self._process.poll() is not None:  # as by the OOM killer
                self.close()
                try:
                    self._start()
                except ValueError as error:
                    raise Refusal(Status.UNAVAILABLE, f"cannot check grammars: {error}") from None
            socket.send_fds(self._link, [b"."], [link.fileno()])


def _last_verdict(link: socket.socket) -> Verdict | None:
    with link.makefile("rb") as stream:
        verdicts = FrameReader[Verdict](Verdict).feed(stream.read())
    return verdicts[-1] if verdicts else None
