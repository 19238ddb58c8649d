"""Turns a chat's fields into what its template is given, in the shapes of OpenAI's API."""

from typing import Any

from headrace.server.refusal import invalid
from headrace.server.text.json_values import TemplateValues, decode_object
from headrace.server.text.tools import checked_tools
from headrace.v1 import inference_pb2 as api

_MAX_CALLS = 4096
_MAX_VARIABLES_BYTES = 256 << 10
_MAX_LABEL_BYTES = 1024
_RELEASED = {"messages", "template_variables", "add_generation_prompt", "role", "content"}
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # each family reads its own


def uses_new_fields(chat: api.Chat) -> bool:
    """Whether it has a field that came with tools, or after them."""
    parts: list[Any] = [chat, *chat.messages]
    return any(field.name not in _RELEASED for part in parts for field, _ in part.ListFields())


def variables_of(chat: api.Chat, values: TemplateValues) -> dict[str, Any]:
    variables = values.of_struct(chat.template_variables)
    if text := chat.template_variables_json:
        field = "chat.template_variables_json"
        _check_size(text, field, _MAX_VARIABLES_BYTES)
        more = values.of_json(text, field)
        if twice := more.keys() & variables.keys():
            raise invalid(f"{field} sets a variable of chat.template_variables again", min(twice))
        variables |= more
    return variables


def tools_of(chat: api.Chat, values: TemplateValues) -> list[dict[str, Any]]:
    shown = []
    for index, (tool, checked) in enumerate(
        zip(chat.tools, checked_tools(chat).values(), strict=True)
    ):
        if tool.definition:
            field = f"chat.tools[{index}].definition"
            definition = decode_object(tool.definition, field)
        else:
            field = checked.field
            function = {given.name: value for given, value in tool.ListFields()}
            if tool.parameters:
                function["parameters"] = checked.parameters
            definition = {"type": "function", "function": function}
        # The two objects around the parameters do not count towards their depth.
        shown.append(values.of(definition, field, level=-2))
    return shown


def messages_of(chat: api.Chat, values: TemplateValues) -> list[dict[str, Any]]:
    if (calls := sum(len(message.tool_calls) for message in chat.messages)) > _MAX_CALLS:
        raise invalid(f"chat.messages has {calls} tool_calls, but may have at most {_MAX_CALLS}")
    return [_message(each, f"chat.messages[{n}]", values) for n, each in enumerate(chat.messages)]


def _message(message: api.ChatMessage, field: str, values: TemplateValues) -> dict[str, Any]:
    shown: dict[str, Any] = {"role": message.role, "content": values.protect(message.content)}
    if (message.reasoning or message.tool_calls) and message.role != "assistant":
        name = "tool_calls" if message.tool_calls else "reasoning"
        raise invalid(f"{field}.{name} is only for the role assistant")
    if message.reasoning:
        shown |= dict.fromkeys(_REASONING_KEYS, values.protect(message.reasoning))
    if message.tool_calls:
        shown["tool_calls"] = [
            _call(call, f"{field}.tool_calls[{index}]", values)
            for index, call in enumerate(message.tool_calls)
        ]
    for key, label in (("tool_call_id", message.tool_call_id), ("name", message.name)):
        if label:
            shown[key] = _label(label, f"{field}.{key}", values)
    return shown


def _call(call: api.ToolCall, field: str, values: TemplateValues) -> dict[str, Any]:
    # Any name will do, since an earlier turn may be another model's.
    if not call.name:
        raise invalid(f"{field}.name is empty")
    function = {
        "name": _label(call.name, f"{field}.name", values),
        "arguments": values.of_json(call.arguments or "{}", f"{field}.arguments"),
    }
    id = {"id": _label(call.id, f"{field}.id", values)} if call.id else {}
    return {**id, "type": "function", "function": function}


def _label(text: str, field: str, values: TemplateValues) -> str:
    _check_size(text, field, _MAX_LABEL_BYTES)
    return values.protect(text)


def _check_size(text: str, field: str, most: int) -> None:
    if (size := len(text.encode())) > most:
        raise invalid(f"{field} has {size} bytes, but may have at most {most}")
