"""A conversation and its tools, as chat completions and /tokenize take them."""

from typing import Annotated, Literal

from msgspec import Meta, Raw

from headrace.server.http.bodies import ABSENT, Few, Part, json_text, parse
from headrace.server.http.chats import arguments_of, role_of, text_of
from headrace.v1 import inference_pb2 as api


class Text(Part, tag="text"):
    text: str
    cache_control: Raw = ABSENT
    prompt_cache_breakpoint: Raw = ABSENT
    annotations: Raw = ABSENT
    id: Raw = ABSENT
    index: Raw = ABSENT


class Declined(Part, tag="refusal"):
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class CalledFunction(Part):
    name: str
    arguments: str = ""
    parsed_arguments: Raw = ABSENT


class ToolCall(Part):
    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None
    index: Raw = ABSENT


class Message(Part):
    """Clients send an answer back as they got it, with whatever their own classes add."""

    role: str
    content: str | Few[Text | Declined] | None = None
    name: str | None = None
    tool_calls: Few[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    audio: None = None
    function_call: None = None
    annotations: Raw = ABSENT
    parsed: Raw = ABSENT
    cache_control: Raw = ABSENT
    provider_specific_fields: Raw = ABSENT


class Function(Part):
    name: str
    description: str | None = None
    parameters: Raw = ABSENT
    strict: bool | None = None


class Tool(Part):
    type: Literal["function"]
    function: Function
    cache_control: Raw = ABSENT


Messages = Annotated[list[Message], Meta(min_length=1, max_length=4096)]


def add_messages(chat: api.Chat, messages: list[Message]) -> None:
    for message in messages:
        added = chat.messages.add(
            role=role_of(message.role),
            content=text_of(message.content or message.refusal, message.role),
            reasoning=message.reasoning or message.reasoning_content,
            tool_call_id=message.tool_call_id,
            name=message.name,
        )
        for call in message.tool_calls or ():
            name, arguments = call.function.name, arguments_of(call.function.arguments)
            added.tool_calls.add(id=call.id, name=name, arguments=arguments)


def add_tools(chat: api.Chat, tools: list[Raw] | None) -> None:
    for index, definition in enumerate(tools or ()):
        function = parse(definition, Tool, f"tools[{index}]").function
        chat.tools.add(
            name=function.name,
            description=function.description,
            parameters=json_text(function.parameters),
            strict=function.strict,
            definition=json_text(definition),
        )


def set_opening(chat: api.Chat, add_generation_prompt: bool | None, continues: bool) -> None:
    if add_generation_prompt is not None:
        chat.add_generation_prompt = add_generation_prompt
    if continues:
        chat.continue_final_message = True
