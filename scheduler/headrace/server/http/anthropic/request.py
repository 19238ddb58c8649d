"""What /v1/messages and /v1/messages/count_tokens take."""

import re
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Raw, field

from headrace.server.http.anthropic.answer import MessageWriter
from headrace.server.http.bodies import ABSENT, Few, Int32, Part, json_text, parse, parse_body
from headrace.server.http.chats import Effort, Turns, named_tool, new_chat, text_of
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import Job, encoded
from headrace.server.http.options import Options
from headrace.server.requests import tokenizing
from headrace.server.requests.gate import Gate
from headrace.v1 import inference_pb2 as api

# Claude Code puts this first, for Anthropic's servers. It varies, and so would void the cache.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:.*")


class Cacheable(Part, kw_only=True):
    cache_control: Raw = ABSENT  # each prefix is cached anyway


class Text(Cacheable, tag="text"):
    text: str
    citations: Raw = ABSENT
    parsed_output: Raw = ABSENT


class Thinking(Cacheable, tag="thinking"):
    thinking: str
    signature: Raw = ABSENT


class RedactedThinking(Cacheable, tag="redacted_thinking"):
    data: Raw  # only the model that wrote it can read it


class ToolUse(Cacheable, tag="tool_use"):
    id: str
    name: str
    input: Raw
    caller: Raw = ABSENT
    toolset_name: None = None


class ToolReference(Cacheable, tag="tool_reference"):
    """What a client's own search for tools has found. Their definitions are in the prompt."""

    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class ToolResult(Cacheable, tag="tool_result"):
    tool_use_id: str
    content: str | Few[Text | ToolReference] | None = None
    is_error: Raw = ABSENT  # templates have no place for it, and the text says what went wrong
    status: Literal["completed", "failed"] | None = None
    toolset_name: None = None


class Message(Part):
    role: Literal["user", "assistant", "system"]
    content: str | Few[Text | Thinking | RedactedThinking | ToolUse | ToolResult]


class ToolKind(Part, forbid_unknown_fields=False):
    """Read first, so that a built-in tool is refused by its type."""

    type: Literal["custom"] | None = None


class Tool(Cacheable):
    name: str
    input_schema: Raw
    description: str | None = None
    strict: bool | None = None
    type: Raw = ABSENT
    eager_input_streaming: Raw = ABSENT  # arguments always stream
    defer_loading: Raw = ABSENT  # each tool is in the prompt from the start


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int32 | None = None
    display: Raw = ABSENT  # it is always shown, since it could not be replayed otherwise


class Format(Part):
    type: Literal["json_schema"]
    schema: Raw


class OutputConfig(Part):
    format: Format | None = None
    effort: Effort | None = None


class MessagesRequest(Options, kw_only=True):
    harmless = Options.harmless | {
        *("cache_control", "diagnostics", "inference_geo", "speed"),
        *("user_profile_id", "workspace_id"),
    }
    fixed: ClassVar[dict[str, Any]] = Options.fixed | {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "mcp_servers": [],
    }

    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    system: str | Few[Text] | None = None
    max_tokens: Int32 | None = None
    stop_sequences: Few[str] | None = None
    tools: Few[Raw] = field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions = field(default_factory=lambda: ThinkingOptions("disabled"))
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: Format | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Raw = ABSENT


def message_job(data: bytes) -> Job:
    body = parse_body(data, MessagesRequest)
    form = body.output_config.format or body.output_format
    schema = json_text(form.schema) if form else None
    request = body.request(body.max_tokens, body.stop_sequences, schema)
    if body.thinking.budget_tokens is not None:
        request.stopping.max_reasoning_tokens = body.thinking.budget_tokens
    request.chat.CopyFrom(_chat(body))
    return Job([encoded(request)], body.stream, MessageWriter)


def count_tokens(gate: Gate, data: bytes) -> dict[str, Any]:
    body = parse_body(data, MessagesRequest)
    request = api.TokenizeRequest(model=body.model, chat=_chat(body))
    return {"input_tokens": len(tokenizing.tokenize(gate, request).token_ids)}


def _chat(body: MessagesRequest) -> api.Chat:
    thinks = body.thinking.type != "disabled"
    chat, turns = new_chat(body.chat_template_kwargs, body.output_config.effort, thinks), Turns()
    if system := _system_prompt(body.system):
        turns.say("system", system)
    for index, message in enumerate(body.messages):
        _add_message(turns, message, f"messages[{index}]")
    turns.add_to(chat)
    if body.messages[-1].role == "assistant":  # a prefill
        chat.continue_final_message = True
    for index, data in enumerate(body.tools):
        parse(data, ToolKind, f"tools[{index}]")
        tool = parse(data, Tool, f"tools[{index}]")
        parameters = json_text(tool.input_schema)
        chat.tools.add(
            name=tool.name, description=tool.description, parameters=parameters, strict=tool.strict
        )
    if choice := body.tool_choice:
        kind = "required" if choice.type == "any" else choice.type
        chat.tool_choice = named_tool(choice.name or "") if kind == "tool" else kind
        chat.parallel_tool_calls = not choice.disable_parallel_tool_use
    return chat


def _system_prompt(system: str | list[Text] | None) -> str:
    if isinstance(system, list):
        system = [block for block in system if not _BILLING_HEADER.fullmatch(block.text)]
    return text_of(system, "system")


def _add_message(turns: Turns, message: Message, path: str) -> None:
    role, content = message.role, message.content
    if isinstance(content, str) or not content:
        turns.say(role, content if isinstance(content, str) else "")
        return
    texts: list[Text] = []
    for block in content:
        if isinstance(block, Text):
            texts.append(block)
        elif role != ("user" if isinstance(block, ToolResult) else "assistant"):
            kind = block.__struct_config__.tag
            raise BadField(path, f"{path} has the role {role}, so it cannot hold a {kind} block")
        elif isinstance(block, ToolResult):
            turns.result(block.tool_use_id, text_of(block.content, "tool"))
        elif isinstance(block, ToolUse):
            turns.call(block.id, block.name, json_text(block.input))
        elif isinstance(block, Thinking):
            turns.think(block.thinking)
    if texts:  # results come first, since they must follow their calls
        turns.say(role, text_of(texts, role))
