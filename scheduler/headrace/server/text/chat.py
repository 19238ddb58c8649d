"""Turns a conversation into prompt ids, with the checkpoint's template in Jinja's sandbox."""

import functools
import inspect
import logging
from typing import Any

from headrace.server.refusal import Refusal, Status, invalid
from headrace.server.text import conversation, templates
from headrace.server.text.answer import plan_answer
from headrace.server.text.encoder import TextEncoder
from headrace.server.text.guard import MarkerGuard
from headrace.server.text.json_values import TemplateValues
from headrace.server.text.parsers.dialect import Dialect
from headrace.server.text.parsers.format import Message
from headrace.server.text.roles import Roles
from headrace.v1.inference_pb2 import Chat

log = logging.getLogger(__name__)


def chat_encoder(
    loaded: Any, encoder: TextEncoder, dialect: Dialect, allow_special_tokens: bool
) -> "ChatEncoder | None":
    """None if no chat can be served. That is only a warning, since text prompts still work."""
    if not loaded.chat_template:
        return None
    # A checkpoint may have a second template, for chats with tools.
    faults = [templates.fault(loaded, tools=None), templates.fault(loaded, tools=[])]
    for fault in dict.fromkeys(filter(None, faults)):
        log.warning("chats that need this template will be refused", extra={"cause": fault})
    return None if all(faults) else ChatEncoder(loaded, encoder, dialect, allow_special_tokens)


class ChatEncoder:
    def __init__(
        self, loaded: Any, encoder: TextEncoder, dialect: Dialect, allow_special_tokens: bool
    ) -> None:
        self._loaded = loaded
        self._encoder = encoder
        self._format = dialect.format
        self._template = templates.template_text(loaded)
        self._guard = self._released_guard = None
        if not allow_special_tokens:
            guard = self._guard = MarkerGuard(loaded.backend_tokenizer, dialect.marker_ids)
            second = guard.changes_matches
            self._released_guard = MarkerGuard(loaded.backend_tokenizer, ()) if second else guard
        # Variables travel as keyword arguments, where `chat_template` would replace the template.
        options = {*inspect.signature(loaded.apply_chat_template).parameters}
        self._reserved = options - {"tools", "documents"} | {"messages", *loaded.special_tokens_map}
        self._roles = Roles(lambda messages: self._apply(messages, [], {}))
        self.shows_tools = templates.shows_tools(loaded)
        self.answer = functools.partial(plan_answer, dialect)

    def encode(self, chat: Chat, most: int | None = None) -> list[int]:
        """Adds no BOS, since the template writes that. `most` is as in TextEncoder.encode."""
        is_new = conversation.uses_new_fields(chat)
        if not (self._guard and self._released_guard):
            rendered = self._render(chat, TemplateValues(str), is_new)
            return self._encoder.encode(rendered, add_special_tokens=False, most=most)
        if is_new:
            guard, hide = self._guard, self._guard.hide_all
        else:  # such callers replay calls in `content`, and need those markers
            guard, hide = self._released_guard, self._released_guard.hide_special
        return guard.encode(self._render(chat, TemplateValues(hide), is_new), most)

    def _render(self, chat: Chat, values: TemplateValues, is_new: bool) -> str:
        variables = conversation.variables_of(chat, values)
        if reserved := self._reserved & variables.keys():
            field = "" if min(reserved) in chat.template_variables else "_json"
            raise invalid(f"chat.template_variables{field} may not set {min(reserved)}")
        if tools := conversation.tools_of(chat, values):
            if "tools" in variables:
                raise invalid("chat.tools and a template variable named tools cannot both be set")
            if not self.shows_tools:
                self._raise_fault(with_tools=True)
                raise invalid("chat.tools cannot be used: the model's chat template shows no tools")
            variables["tools"] = tools
        messages = conversation.messages_of(chat, values)
        callers = [n for n, message in enumerate(messages) if "tool_calls" in message]
        if callers and not self._format.renders_calls(self._template):
            field = f"chat.messages[{callers[0]}].tool_calls"
            raise invalid(f"{field} cannot be used: the model's chat template shows no calls")
        variables |= _ending(chat)
        if is_new:
            messages = self._roles.placed(messages)
        else:
            self._roles.warn_of_loss(messages)
        try:
            return self._apply(messages, tools, variables)
        except Exception as error:  # a template is a program: it can raise anything
            self._raise_fault(with_tools=variables.get("tools") is not None)
            raise invalid("the model's template refused this chat", quote=str(error)) from None

    def _apply(
        self, messages: list[Message], tools: list[Message], variables: dict[str, Any]
    ) -> str:
        messages = self._format.adapt(messages, tools, self._template)
        return str(self._loaded.apply_chat_template(messages, tokenize=False, **variables))

    def _raise_fault(self, with_tools: bool) -> None:
        if fault := templates.fault(self._loaded, [] if with_tools else None):
            raise Refusal(Status.FAILED_PRECONDITION, fault) from None


def _ending(chat: Chat) -> dict[str, bool]:
    if not chat.continue_final_message:
        opening = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
        return {"add_generation_prompt": opening}
    if chat.add_generation_prompt:
        raise invalid("chat.continue_final_message and add_generation_prompt cannot both be true")
    if chat.messages[-1].role != "assistant" or chat.messages[-1].tool_calls:
        raise invalid(
            "chat.continue_final_message needs an assistant's message last, without calls"
        )
    return {"continue_final_message": True}
