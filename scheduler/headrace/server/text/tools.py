"""Checks a chat's tools, and its choice among them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from headrace.server.refusal import invalid
from headrace.server.text.grammars.keywords import ENFORCED
from headrace.server.text.grammars.schema import checked_schema
from headrace.server.text.json_values import MAX_DEPTH, check_brackets, decode_object, depth
from headrace.v1 import inference_pb2 as api

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_MAX_TOOLS = 1024
_MAX_BYTES = 2 << 20  # of all tools together
_MODES = ("", "auto", "none", "required")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    field: str  # the name of `parameters` in errors
    enforced: bool = False  # then `parameters` is as `checked_schema` rewrites it


def checked_tools(chat: api.Chat) -> dict[str, Tool]:
    if len(chat.tools) > _MAX_TOOLS:
        raise invalid(f"chat.tools has {len(chat.tools)} tools, but may have at most {_MAX_TOOLS}")
    if (size := sum(tool.ByteSize() for tool in chat.tools)) > _MAX_BYTES:
        raise invalid(f"chat.tools has {size} bytes, but may have at most {_MAX_BYTES}")
    check_brackets("".join(tool.parameters for tool in chat.tools), "chat.tools")
    tools: dict[str, Tool] = {}
    for index, tool in enumerate(chat.tools):
        field = f"chat.tools[{index}]"
        if not _NAME.fullmatch(tool.name):
            reason = f"{field}.name must be 1 to 128 letters, digits, '_', '-' or '.'"
            raise invalid(reason, quote=tool.name)
        if tool.name in tools:
            raise invalid(f"{field}.name is also an earlier tool's", quote=tool.name)
        field += ".parameters"
        tools[tool.name] = Tool(tool.name, _parameters(tool.parameters, field), field)
    if chat.tool_choice == "required" and not tools:
        raise invalid("chat.tool_choice is required, but chat.tools is empty")
    if chat.tool_choice not in _MODES and chat.tool_choice not in tools:
        reason = "chat.tool_choice must be auto, none, required or the name of one of chat.tools"
        raise invalid(reason, quote=chat.tool_choice)
    return tools


def chosen_tools(chat: api.Chat) -> dict[str, Tool]:
    """Those that the model may call."""
    tools, choice = checked_tools(chat), chat.tool_choice or "auto"
    chosen = {} if choice == "none" else tools if choice in _MODES else {choice: tools[choice]}
    strict = {tool.name for tool in chat.tools if tool.strict or choice != "auto"}
    return {name: _enforced(tool) if name in strict else tool for name, tool in chosen.items()}


def _enforced(tool: Tool) -> Tool:
    schema = tool.parameters | {"type": "object"}
    if _takes_no_arguments(schema):
        schema["additionalProperties"] = False
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return Tool(tool.name, json.loads(checked_schema(text, tool.field)), tool.field, enforced=True)


def _takes_no_arguments(schema: dict[str, Any]) -> bool:
    """As Pydantic and MCP describe such a function, although that schema allows any key."""
    others = (schema.keys() & ENFORCED.keys()) - {"type", "properties", "required"}
    return schema.get("properties") == {} and not (schema.get("required") or others)


def _parameters(text: str, field: str) -> dict[str, Any]:
    if not text:
        return {"properties": {}, "additionalProperties": False}
    schema = decode_object(text, field)
    if depth(schema) > MAX_DEPTH:
        raise invalid(f"{field} is nested more than {MAX_DEPTH} deep")
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise invalid(f"{field} must describe an object, but its type is another", str(kind))
    return schema
