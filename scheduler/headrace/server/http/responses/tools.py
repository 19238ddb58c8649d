"""The tools of /v1/responses. Templates know no namespaces, so those become part of the names."""

from typing import Annotated

from msgspec import Meta, Raw

from headrace.server.http.bodies import ABSENT, Few, Part, json_text
from headrace.v1 import inference_pb2 as api

# By the name that the model calls: the fields that name the call for the client.
Names = dict[str, dict[str, str]]


class Function(Part, tag="function"):
    name: str
    description: str | None = None
    parameters: Raw = ABSENT
    strict: bool | None = None
    defer_loading: Raw = ABSENT  # each tool is in the prompt from the start
    output_schema: Raw = ABSENT


class Namespace(Part, tag="namespace"):
    name: Annotated[str, Meta(max_length=128)]  # it is copied for each of its tools
    tools: Few[Function]
    description: str | None = None


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def add_tools(chat: api.Chat, tools: list[Function | Namespace]) -> Names:
    names: Names = {}
    for tool in tools:
        if isinstance(tool, Function):
            _add(chat, tool, tool.name, tool.description)
            continue
        for index, function in enumerate(tool.tools):
            name = full_name(tool.name, function.name)
            names[name] = {"namespace": tool.name, "name": function.name}
            # The namespace's own description may be long, so only its first tool has it.
            texts = [None if index else tool.description, function.description]
            _add(chat, function, name, "\n\n".join(filter(None, texts)))
    return names


def _add(chat: api.Chat, function: Function, name: str, description: str | None) -> None:
    parameters, strict = json_text(function.parameters), function.strict
    chat.tools.add(name=name, description=description, parameters=parameters, strict=strict)
