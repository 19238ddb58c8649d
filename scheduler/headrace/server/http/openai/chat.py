"""/v1/chat/completions."""

from functools import partial
from typing import Any, ClassVar, Literal

from msgspec import Raw

from headrace.server.http.bodies import ABSENT, Few, Int32, Part, parse_body
from headrace.server.http.chats import Effort, named_tool, new_chat
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import Job, encoded
from headrace.server.http.openai.choices import ChoiceWriter, Wanted
from headrace.server.http.openai.messages import Messages, add_messages, add_tools, set_opening
from headrace.server.http.openai.options import ChoiceOptions
from headrace.v1 import inference_pb2 as api


class FunctionName(Part):
    name: str


class NamedChoice(Part):
    type: Literal["function"]
    function: FunctionName


class ChatRequest(ChoiceOptions, kw_only=True):
    harmless = ChoiceOptions.harmless | {"prediction"}
    fixed: ClassVar[dict[str, Any]] = ChoiceOptions.fixed | {
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "echo": False,
        "add_special_tokens": False,
        "include_reasoning": True,
    }

    messages: Messages
    tools: Few[Raw] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: Int32 | None = None
    logprobs: bool = False
    top_logprobs: Int32 = 0
    reasoning_effort: Effort | None = None
    thinking_token_budget: Int32 | None = None
    chat_template_kwargs: Raw = ABSENT
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


def chat_job(data: bytes) -> Job:
    body = parse_body(data, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs", "top_logprobs needs logprobs to be true")
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = body.choice_request(most, body.top_logprobs if body.logprobs else None)
    if body.thinking_token_budget is not None:
        request.stopping.max_reasoning_tokens = body.thinking_token_budget
    chat, choice = request.chat, body.tool_choice
    chat.CopyFrom(new_chat(body.chat_template_kwargs, body.reasoning_effort))
    add_messages(chat, body.messages)
    add_tools(chat, body.tools)
    set_opening(chat, body.add_generation_prompt, body.continue_final_message)
    if choice:
        chat.tool_choice = choice if isinstance(choice, str) else named_tool(choice.function.name)
    if body.parallel_tool_calls is not None:
        chat.parallel_tool_calls = body.parallel_tool_calls
    return Job([encoded(request)], body.stream, partial(ChatWriter, Wanted.of(body, body.logprobs)))


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _choice(self, response: api.GenerateResponse) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": response.text, "refusal": None}
        if response.reasoning:
            message["reasoning"] = response.reasoning
        if response.tool_calls:
            message["tool_calls"] = [*map(_call, response.tool_calls)]
            message["content"] = response.text or None
        return self._with_logprobs(response) | {"message": message}

    def _delta(self, response: api.GenerateResponse, is_first: bool) -> dict[str, Any] | None:
        delta: dict[str, Any] = {"role": "assistant", "content": ""} if is_first else {}
        if text := response.text:
            delta["content"] = text
        if reasoning := response.reasoning:
            delta["reasoning"] = reasoning
        if calls := response.tool_calls:
            delta["tool_calls"] = [{"index": call.index, **_call(call)} for call in calls]
        if not (delta or response.finish_reason or self._wanted.logprobs or self._wanted.token_ids):
            return None
        choice = self._with_logprobs(response)
        choice["delta"] = delta
        return choice

    def _beside_choices(self) -> dict[str, Any]:
        return {"prompt_token_ids": self._prompt_ids(0)} if self._wanted.token_ids else {}

    def _with_logprobs(self, response: api.GenerateResponse) -> dict[str, Any]:
        choice = self._common(response)
        if self._wanted.logprobs:
            choice["logprobs"] = self._logprobs.of_chat(response)
        return choice


def _call(call: api.ToolCall) -> dict[str, Any]:
    if not call.name:  # a later part of a streamed call
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
