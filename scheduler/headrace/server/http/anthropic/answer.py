"""What /v1/messages gives: a list of content blocks, whole or as events."""

from typing import Any

from msgspec import Raw

from headrace.server.http.anthropic.errors import error_body
from headrace.server.http.blocks import Block, BlockWriter
from headrace.server.http.jobs import encode, named_event
from headrace.server.refusal import Refusal
from headrace.v1 import inference_pb2 as api

_STOP_REASONS = {
    api.FINISH_REASON_STOP: "end_turn",
    api.FINISH_REASON_LENGTH: "max_tokens",
    api.FINISH_REASON_TOOL_CALLS: "tool_use",
}
# By a block's kind: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Clients send back only the thinking that has a signature. We never check one.
_SIGNATURE = "unsigned"


class MessageWriter(BlockWriter):
    def whole(self, response: api.GenerateResponse) -> bytes:
        self._take_whole(response)
        content = [_content(block, _SIGNATURE) for block in self._blocks]
        return encode(self._message(content, response.usage) | _stop(response))

    def failure(self, refusal: Refusal) -> bytes:
        return named_event(error_body(refusal))

    def _begin(self) -> bytes:
        message = self._message([], self._run.answers.usage())
        return named_event({"type": "message_start", "message": message})

    def _open(self, block: Block) -> bytes:
        start = {"index": block.index, "content_block": _content(block, "")}
        return named_event({"type": "content_block_start", **start})

    def _extend(self, block: Block, piece: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: piece})

    def _close(self, block: Block) -> bytes:
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind == "reasoning":
            return _delta(block, {"type": "signature_delta", "signature": _SIGNATURE}) + stop
        return stop

    def _end(self, last: api.GenerateResponse) -> bytes:
        summary = {"type": "message_delta", "delta": _stop(last), "usage": _usage(last.usage)}
        return named_event(summary) + named_event({"type": "message_stop"})

    def _message(self, content: list[dict[str, Any]], usage: api.Usage) -> dict[str, Any]:
        return {
            "id": f"msg_{self._run.key}",
            "type": "message",
            "role": "assistant",
            "model": self._run.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }


def _content(block: Block, signature: str) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = Raw(block.text or "{}")
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _delta(block: Block, delta: dict[str, str]) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})


def _stop(last: api.GenerateResponse) -> dict[str, str | None]:
    reason = _STOP_REASONS[last.finish_reason]
    if reason == "end_turn" and last.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(usage: api.Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # Anthropic's leaves them out
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
