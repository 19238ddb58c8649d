"""Gets each message into the prompt. Many templates skip or refuse one that is out of place."""

import copy
import functools
import itertools
import logging
from collections.abc import Callable

from headrace.server.refusal import invalid
from headrace.server.text.parsers.format import Message
from headrace.server.text.parsers.history import with_results
from headrace.server.text.templates import PROBE

log = logging.getLogger(__name__)

_SYSTEM, _USER, _ASSISTANT = ({"role": r, "content": "a"} for r in ("system", "user", "assistant"))
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "content": "a"}
# A short chat for each role that one can end with. Any other role counts as the assistant's.
_ENDING_WITH: dict[str, list[Message]] = {
    "": [],
    "system": [_SYSTEM],
    "user": [_USER],
    "assistant": [_USER, _ASSISTANT],
    "tool": [_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT],
}


class Roles:
    """Finds out where a template shows a role by rendering short chats."""

    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        self._render = render
        self._shows = functools.lru_cache(256)(self._probe)
        self._has_warned = False
        # A template that needs a variable refuses every probe, which then says nothing of roles.
        self._can_probe = self._rendered([_USER]) is not None

    def placed(self, messages: list[Message]) -> list[Message]:
        """A later system message that has no place becomes the user's. Moving it up to the first
        would change the prompt's start, and so void the cache, whenever an agent adds one.
        """
        placed: list[tuple[Message, list[str]]] = []  # each with the texts that it is to hold
        before, was_moved, index = "", False, 0
        for message, results in with_results(messages):
            role = message["role"]
            if is_moved := role == "system" and self._can_probe and not self._shows(before, role):
                role = "system" if before == "system" else "user"
            elif role not in ("user", "assistant") and self._shows(before, role) is False:
                reason = "in that place, the model's chat template would leave out the role"
                raise invalid(f"chat.messages[{index}] cannot be used: {reason}", quote=role)
            if (is_moved or was_moved) and role == before:  # some templates demand alternation
                placed[-1][1].append(message["content"])
            else:
                placed += [(m, [m["content"]]) for m in (message | {"role": role}, *results)]
            if role != "system" or not before:
                before = "tool" if results else role if role in ("system", "user") else "assistant"
            was_moved, index = is_moved, index + 1 + len(results)
        return [message | {"content": "\n\n".join(texts)} for message, texts in placed]

    def warn_of_loss(self, messages: list[Message]) -> None:
        """For a chat that keeps its released ids, and so can be neither changed nor refused."""
        for before, role in itertools.pairwise(["", *(message["role"] for message in messages)]):
            if self._has_warned or role in ("user", "assistant"):
                continue
            before = before if before in ("", "system", "user") else "assistant"
            if self._shows(before, role) is False:
                self._has_warned = True
                log.warning("the chat template has left out a message, for its role or its place")

    def _probe(self, before: str, role: str) -> bool | None:
        """Whether a message of `role` is shown behind one of `before`. None if it is refused."""
        text = self._rendered([*_ENDING_WITH[before], {"role": role, "content": PROBE}, _USER])
        return None if text is None else PROBE in text

    def _rendered(self, messages: list[Message]) -> str | None:
        try:
            return self._render([*map(copy.deepcopy, messages)])
        except Exception:  # a template is a program: it can raise anything
            return None
