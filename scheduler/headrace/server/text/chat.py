"""Turns a conversation into prompt ids, with the checkpoint's template in Jinja's sandbox."""

import inspect
import logging
import re
import secrets
from collections.abc import Callable
from typing import Any

from google.protobuf import struct_pb2
from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, Tokenizer

from headrace.server.refusal import Refusal, Status, invalid
from headrace.server.text.encoder import TextEncoder
from headrace.server.text.markers import Markers
from headrace.v1.inference_pb2 import Chat

log = logging.getLogger(__name__)


def chat_encoder(
    loaded: Any, encoder: TextEncoder, allow_special_tokens: bool
) -> "ChatEncoder | None":
    """None if no chat can be served. That is only a warning, since text prompts still work."""
    if not loaded.chat_template:
        return None
    # A checkpoint may have a second template, for chats with tools.
    faults = [_fault(loaded, tools=None), _fault(loaded, tools=[])]
    for fault in dict.fromkeys(filter(None, faults)):
        log.warning("chats that need this template will be refused", extra={"cause": fault})
    return None if all(faults) else ChatEncoder(loaded, encoder, allow_special_tokens)


def _fault(loaded: Any, tools: list[Any] | None) -> str | None:
    """What is wrong with the template that these tools select, whatever the messages are."""
    try:
        loaded.get_chat_template(tools=tools)
    except ValueError:
        return "none of the model's chat templates is named default"
    try:
        loaded.apply_chat_template([{"role": "user", "content": ""}], tools=tools, tokenize=False)
    except TemplateSyntaxError as error:
        return f"the model's chat template does not compile: line {error.lineno}: {error.message}"
    except Exception:  # it runs, and may well accept other chats than this one
        return None
    return None


class ChatEncoder:
    def __init__(self, loaded: Any, encoder: TextEncoder, allow_special_tokens: bool) -> None:
        self._loaded = loaded
        self._encoder = encoder
        self._guard = None if allow_special_tokens else MarkerGuard(loaded.backend_tokenizer)
        # Variables travel as keyword arguments, where `chat_template` would replace the template.
        options = {*inspect.signature(loaded.apply_chat_template).parameters}
        self._reserved = options - {"tools", "documents"} | {"messages", *loaded.special_tokens_map}

    def encode(self, chat: Chat, most: int | None = None) -> list[int]:
        """Adds no BOS, since the template writes that. `most` is as in TextEncoder.encode."""
        if self._guard:
            return self._guard.encode(self._render(chat, self._guard.hide), most)
        return self._encoder.encode(self._render(chat, str), add_special_tokens=False, most=most)

    def _render(self, chat: Chat, protect: Callable[[str], str]) -> str:
        variables = _plain_dict(chat.template_variables, protect)
        if reserved := self._reserved & variables.keys():
            raise invalid(f"chat.template_variables may not set {min(reserved)}")
        messages = [{"role": m.role, "content": protect(m.content)} for m in chat.messages]
        opening = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
        try:
            rendered: str = self._loaded.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=opening, **variables
            )
        except Exception as error:  # a template is a program: it can raise anything
            if fault := _fault(self._loaded, None if variables.get("tools") is None else []):
                raise Refusal(Status.FAILED_PRECONDITION, fault) from None
            raise invalid("the model's template refused this chat", quote=str(error)) from None
        return rendered


class MarkerGuard:
    """Keeps special tokens ("markers") that a caller typed apart from those of the template.

    The caller's are hidden behind codes while the template renders. Then they are put back, and
    the template's are swapped for secret aliases. A copy of the tokenizer that knows the aliases,
    and reads markers as plain text, encodes the prompt in one piece.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        copy = Tokenizer.from_str(tokenizer.to_str())
        copy.encode_special_tokens = True
        special = {id: t for id, t in tokenizer.get_added_tokens_decoder().items() if t.special}
        # Digits pass unchanged through a template's filters and a tokenizer's normalizer.
        code, alias = (str(10**30 + secrets.randbelow(10**30)) for _ in range(2))
        aliases = {id: f"<{alias}{id}>" for id in special}
        copy.add_tokens([_renamed(special[id], aliases[id]) for id in special])
        self._encoder = TextEncoder(copy)
        self._true_ids = {copy.token_to_id(name): id for id, name in aliases.items()}

        self._codes = {token.content: f"{code}{id:08}" for id, token in special.items()}
        self._separator = f"{code}{'9' * 8}"
        self._swaps = {
            **{token.content: aliases[id] for id, token in special.items()},
            **{hidden: marker for marker, hidden in self._codes.items()},
            self._separator: "",
        }
        self._marker = Markers({id: token.content for id, token in special.items()}).pattern
        self._marker_or_code = re.compile(rf"{self._marker.pattern}|{code}[0-9]{{8}}")
        self._beginnings = tuple({m[:end] for m in self._codes for end in range(1, len(m))})

    def hide(self, text: str) -> str:
        text = self._marker.sub(lambda marker: self._codes[marker[0]], text)
        # Half a marker must not join up with whatever the template puts next.
        trimmed = text.rstrip()
        if trimmed.endswith(self._beginnings):
            return trimmed + self._separator + text[len(trimmed) :]
        return text

    def encode(self, rendered: str, most: int | None) -> list[int]:
        text = self._marker_or_code.sub(lambda old: self._swaps.get(old[0], old[0]), rendered)
        ids = self._encoder.encode(text, add_special_tokens=False, most=most)
        return list(map(self._true_ids.get, ids, ids))


def _renamed(token: AddedToken, name: str) -> AddedToken:
    return AddedToken(
        name,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )


def _plain_dict(struct: struct_pb2.Struct, protect: Callable[[str], str]) -> dict[str, Any]:
    # A protobuf map has no order, and the same request should always give the same prompt.
    return {protect(key): _plain(struct.fields[key], protect) for key in sorted(struct.fields)}


def _plain(value: struct_pb2.Value, protect: Callable[[str], str]) -> Any:
    match value.WhichOneof("kind"):
        case "string_value":
            return protect(value.string_value)
        case "number_value":
            number = value.number_value
            return int(number) if number.is_integer() else number
        case "bool_value":
            return value.bool_value
        case "struct_value":
            return _plain_dict(value.struct_value, protect)
        case "list_value":
            return [_plain(item, protect) for item in value.list_value.values]
    return None
