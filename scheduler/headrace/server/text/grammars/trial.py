"""A process that tries grammars out, each in a fork of itself with limits on time and memory.

llguidance's own limits are not enough: 2 KB of schema can keep it busy for minutes, and a long
chain of references overflows its stack. A thread could be neither stopped nor survived.
"""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from msgspec import Struct, msgpack

from headrace.server.refusal import Refusal
from headrace.server.text.grammars.schema import Rewritten
from headrace.wire.framing import frame
from headrace.wire.grammar import LIMITS, build_tokenizer, new_matcher
from headrace.wire.plan import Vocabulary

# The worker does the same work again, and a step may wait for it. Real schemas take milliseconds.
COMPILE_CPU_S = 0.5
_MASK_CPU_S = 0.1
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than any thread of the worker has
_SHAPING = ("type", "properties", "additionalProperties", "items")
# Around its cause, an error says where it was in the rewritten schema, and quotes that.
_SURROUNDINGS = re.compile(
    r"^at \S+ failed to compile JSON schema: |\n +(\d+ \||while processing).*|<non-verbose/>",
    re.DOTALL,
)
_PLAINER = {
    "coerce_one_of": "a value might fit two of its options; use anyOf if that does no harm",
    "NoExtensionBias": "no text fits it",
}


class Job(Struct):
    grammar: str
    field: str  # what an error names, unless it is traced to one of the schemas
    schemas: dict[str, str]  # by field: those that the grammar may have been made of


class Verdict(Struct):
    """Of several for one job, the last holds."""

    reason: str = ""  # empty if all is well
    quote: str = ""


def main() -> None:
    """Reads a vocabulary from stdin, and then takes a socket for each job from the server."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):  # the last reaps the forks
        signal.signal(number, signal.SIG_IGN)
    server = socket.socket(fileno=int(sys.argv[1]))
    try:
        tokenizer = build_tokenizer(msgpack.decode(sys.stdin.buffer.read(), type=Vocabulary))
    except ValueError as error:
        return server.sendall(frame(Verdict(str(error))))
    server.sendall(frame(Verdict()))
    server.shutdown(socket.SHUT_WR)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    while descriptors := socket.recv_fds(server, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            if not os.fork():
                server.close()
                thread = threading.Thread(target=_answer, args=(link, tokenizer))
                thread.start()
                thread.join()
                os._exit(0)


def _answer(link: socket.socket, tokenizer: LLTokenizer) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    job = msgpack.decode(link.makefile("rb").read(), type=Job)
    signal.setitimer(signal.ITIMER_PROF, COMPILE_CPU_S)  # its signal ends the process
    matcher = new_matcher(tokenizer, job.grammar)
    if not matcher.is_error():
        signal.setitimer(signal.ITIMER_PROF, _MASK_CPU_S)
        matcher.compute_bitmask()
    if not matcher.is_error():
        link.sendall(frame(Verdict()))
    else:
        signal.setitimer(signal.ITIMER_PROF, COMPILE_CPU_S)
        cause = _cause(matcher.get_error())
        link.sendall(frame(Verdict(f"{job.field} cannot be enforced", cause)))
        if located := next(_located(cause, job.schemas), None):
            link.sendall(frame(located))
    link.shutdown(socket.SHUT_WR)


def _located(cause: str, schemas: dict[str, str]) -> Iterator[Verdict]:
    """llguidance names no place, so this seeks the first subschema that fails alike on its own."""
    for field, text in schemas.items():
        with contextlib.suppress(Refusal):  # a tool's that is not enforced
            whole = Rewritten(text, field)
            if _error_of(whole.schema) != cause:
                continue
            around = {"$defs": dict.fromkeys(whole.schema["$defs"], True)}
            around["x-guidance"] = whole.schema["x-guidance"]
            for path, part in whole.parts:
                if _error_of(part | around) == cause:
                    keyword = _culprit(part, around, cause)
                    reason = f'{field}: "{keyword}" cannot be enforced, at'
                    yield Verdict(reason, f"{path}/{keyword}: {cause}")
            yield Verdict(f"{field} cannot be enforced", cause)


def _culprit(part: dict[str, Any], around: dict[str, Any], cause: str) -> str:
    """The keyword without which the error goes. Those that only give a shape are blamed last."""
    suspects = [keyword for keyword in part if keyword not in _SHAPING] or [*part][::-1]
    for keyword in suspects:
        if _error_of({k: v for k, v in part.items() if k != keyword} | around) != cause:
            return keyword
    return suspects[0]


def _error_of(schema: dict[str, Any]) -> str:
    return _cause(LLMatcher.validate_grammar(f"start: %json {json.dumps(schema)}", limits=LIMITS))


def _cause(error: str) -> str:
    cause = " ".join(_SURROUNDINGS.sub("", error).split())
    return next((plain for sign, plain in _PLAINER.items() if sign in cause), cause)


if __name__ == "__main__":
    main()
