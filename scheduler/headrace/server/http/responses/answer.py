"""What /v1/responses gives: a list of items, whole or as events."""

import itertools
from typing import Any

from msgspec import Raw

from headrace.server.http.blocks import Block, BlockWriter
from headrace.server.http.jobs import Run, encode, named_event
from headrace.server.http.openai.errors import error_body
from headrace.server.http.responses.tools import Names
from headrace.server.refusal import Refusal
from headrace.v1 import inference_pb2 as api

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponseWriter(BlockWriter):
    def __init__(self, repeated: dict[str, Raw], names: Names, run: Run) -> None:
        super().__init__(run)
        self._repeated = repeated
        self._names = names
        self._sequence = itertools.count()

    def whole(self, response: api.GenerateResponse) -> bytes:
        self._take_whole(response)
        return encode(self._finished(response))

    def failure(self, refusal: Refusal) -> bytes:
        error = error_body(refusal)["error"]
        # The reference has the error's fields at the top, and the clients look for them in `error`.
        flat = {name: error[name] for name in ("code", "message", "param")}
        failed = self._response("failed", error=flat)
        return self._event("error", **flat, error=error) + self._event(
            "response.failed", response=failed
        )

    def _begin(self) -> bytes:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=response) for kind in kinds)

    def _open(self, block: Block) -> bytes:
        events = self._item_event("added", block, "in_progress")
        if block.kind != "call":
            events += self._part_event("response.content_part.added", block, part=_part(block))
        return events

    def _extend(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            return self._block_event("response.function_call_arguments.delta", block, delta=piece)
        kind = f"response.{_PART_TYPES[block.kind]}.delta"
        return self._part_event(kind, block, delta=piece, logprobs=())

    def _close(self, block: Block) -> bytes:
        if block.kind == "call":  # only the answer's end tells whether its calls count
            return b""
        kind = f"response.{_PART_TYPES[block.kind]}.done"
        return (
            self._part_event(kind, block, text=block.text, logprobs=())
            + self._part_event("response.content_part.done", block, part=_part(block))
            + self._item_event("done", block, "completed")
        )

    def _end(self, last: api.GenerateResponse) -> bytes:
        events, counts = b"", last.finish_reason == api.FINISH_REASON_TOOL_CALLS
        for block in self._blocks:
            if block.kind == "call":
                if counts:
                    kind, name = "response.function_call_arguments.done", self._name(block)["name"]
                    events += self._block_event(kind, block, name=name, arguments=block.text)
                events += self._item_event("done", block, "completed" if counts else "incomplete")
        response = self._finished(last)
        return events + self._event(f"response.{response['status']}", response=response)

    def _finished(self, last: api.GenerateResponse) -> dict[str, Any]:
        usage, cut = last.usage, last.finish_reason == api.FINISH_REASON_LENGTH
        calls_count = last.finish_reason == api.FINISH_REASON_TOOL_CALLS
        blocks = [block for block in self._blocks if calls_count or block.kind != "call"]
        cache = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        return self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[self._item(block, "completed") for block in blocks],
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cache,
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        )

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        return {
            "id": f"resp_{self._run.key}",
            "object": "response",
            "created_at": self._run.created,
            "model": self._run.model,
            "status": status,
            "store": False,
            "output": (),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._repeated,
            **fields,
        }

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item = {"id": self._id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call.id, **self._name(block), "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        return {"type": "reasoning", **item, "summary": (), "content": content}

    def _name(self, block: Block) -> dict[str, str]:
        return self._names.get(block.call.name) or {"name": block.call.name}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._run.key}{block.index}"

    def _item_event(self, step: str, block: Block, status: str) -> bytes:
        item = self._item(block, status)
        return self._event(f"response.output_item.{step}", output_index=block.index, item=item)

    def _part_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        return self._block_event(kind, block, content_index=0, **fields)

    def _block_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": kind, "sequence_number": next(self._sequence), **fields})


def _part(block: Block) -> dict[str, Any]:
    part = {"type": _PART_TYPES[block.kind], "text": block.text}
    return {**part, "annotations": (), "logprobs": ()} if block.kind == "text" else part
