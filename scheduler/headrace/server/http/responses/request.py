"""What /v1/responses takes. Nothing is stored, so `input` holds the whole conversation."""

from functools import partial
from typing import Any, ClassVar, Literal

from msgspec import Raw, field

from headrace.server.http.bodies import ABSENT, Few, Int32, Part, json_text, parse, parse_body
from headrace.server.http.chats import (
    Effort,
    Turns,
    arguments_of,
    named_tool,
    new_chat,
    role_of,
    text_of,
)
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import Job, encode, encoded
from headrace.server.http.openai.messages import Declined
from headrace.server.http.openai.options import OPENAI_HARMLESS, NamedSchema, schema_of
from headrace.server.http.options import Options
from headrace.server.http.responses.answer import ResponseWriter
from headrace.server.http.responses.tools import Function, Namespace, add_tools, full_name


class Text(Part):
    text: str
    annotations: Raw = ABSENT
    logprobs: Raw = ABSENT
    parsed: Raw = ABSENT
    prompt_cache_breakpoint: Raw = ABSENT
    cache_control: Raw = ABSENT


class InputText(Text, tag="input_text"): ...


class OutputText(Text, tag="output_text"): ...


class ReasoningText(Text, tag="reasoning_text"): ...


Content = str | Few[InputText | OutputText | ReasoningText | Declined]


class Typed(Part, forbid_unknown_fields=False):
    """An item's kind. A message need not state it, so the items cannot be a tagged union."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"


class Item(Part, kw_only=True):
    type: Raw = ABSENT
    id: Raw = ABSENT
    status: Raw = ABSENT


class Message(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Raw = ABSENT


class Thought(Item):
    content: Content | None = None
    # Only another server's reasoning has these, and no other model could use them.
    summary: Raw = ABSENT
    encrypted_content: Raw = ABSENT


class Calling(Item, kw_only=True):
    call_id: str
    namespace: str | None = None
    caller: Raw = ABSENT


class FunctionCall(Calling):
    name: str
    arguments: str
    parsed_arguments: Raw = ABSENT
    is_async: Literal[False] | None = field(default=None, name="async")
    async_: None = None  # the same, as OpenAI's Python classes dump it


class FunctionOutput(Calling):
    output: Content
    name: Raw = ABSENT


class NamedChoice(Part, tag="function"):
    name: str


class Format(NamedSchema, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Part):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Part):
    effort: Effort | None = None
    context: Literal["auto"] | None = None
    # The reasoning itself is returned, and never a summary.
    summary: Raw = ABSENT
    generate_summary: Raw = ABSENT


class ResponsesRequest(Options, kw_only=True):
    # `max_tool_calls` counts only the calls of built-in tools.
    harmless = OPENAI_HARMLESS | {"stream_options", "max_tool_calls", "client_metadata"}
    harmless -= {"metadata"}
    fixed: ClassVar[dict[str, Any]] = Options.fixed | {
        "previous_response_id": None,
        "conversation": None,
        "background": False,
        "truncation": "disabled",
        "top_logprobs": 0,
    }

    input: str | Few[Raw]
    instructions: str | None = None
    tools: Few[Function | Namespace] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Int32 | None = None
    stop: str | Few[str] | None = None
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: Reasoning = field(default_factory=Reasoning)
    include: Few[str] = field(default_factory=list)
    metadata: Raw = ABSENT
    chat_template_kwargs: Raw = ABSENT


# An answer repeats these fields of its request.
_REPEATED = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"),
    *("temperature", "top_p", "metadata"),
)


def response_job(data: bytes) -> Job:
    body = parse_body(data, ResponsesRequest)
    if "message.output_text.logprobs" in body.include:
        raise BadField("include", "include cannot ask for logprobs: use /v1/chat/completions")
    form, choice = body.text.format, body.tool_choice
    schema = schema_of(form.type, form, "text.format") if form else None
    request = body.request(body.max_output_tokens, body.stop, schema)
    chat = request.chat
    chat.CopyFrom(new_chat(body.chat_template_kwargs, body.reasoning.effort))
    _turns(body).add_to(chat)
    names = add_tools(chat, body.tools)
    chat.tool_choice = choice if isinstance(choice, str) else named_tool(choice.name)
    chat.parallel_tool_calls = body.parallel_tool_calls

    repeated = {name: getattr(body, name) for name in _REPEATED}
    repeated["text"] = {"format": form or {"type": "text"}}
    repeated["reasoning"] = {"effort": body.reasoning.effort, "summary": None}
    spelled = {name: _one_line(value) for name, value in repeated.items()}
    return Job([encoded(request)], body.stream, partial(ResponseWriter, spelled, names))


def _turns(body: ResponsesRequest) -> Turns:
    turns = Turns()
    if body.instructions:
        turns.say("system", body.instructions)
    if isinstance(body.input, str):
        turns.say("user", body.input)
        return turns
    for index, item in enumerate(body.input):
        path = f"input[{index}]"
        match parse(item, Typed, path).type:
            case "message":
                message = parse(item, Message, path)
                turns.say(role_of(message.role), text_of(message.content, message.role))
            case "reasoning":
                turns.think(text_of(parse(item, Thought, path).content, "assistant"))
            case "function_call":
                call = parse(item, FunctionCall, path)
                name = full_name(call.namespace, call.name)
                turns.call(call.call_id, name, arguments_of(call.arguments))
            case "function_call_output":
                result = parse(item, FunctionOutput, path)
                turns.result(result.call_id, text_of(result.output, "tool"))
    return turns


def _one_line(value: Any) -> Raw:
    """The caller's own JSON may have line breaks between its values, which would end an event."""
    return Raw(json_text(Raw(encode(value).translate(None, b"\r\n"))) or "null")
