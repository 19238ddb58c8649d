"""/v1/models. Anthropic's has the same path, so an entry has the fields of both."""

import time
from datetime import UTC, datetime
from typing import Any

from headrace.server.requests.gate import Gate

_STARTED_AT = int(time.time())


def describe_model(gate: Gate, name: str) -> dict[str, Any]:
    longest = gate.capacity.max_sequence_len
    return {
        "id": name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "headrace",
        "max_model_len": longest,
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(_STARTED_AT, UTC),
        "lifecycle": "active",
        "max_input_tokens": longest - 1,
    }


def list_models(gate: Gate, name: str) -> dict[str, Any]:
    names = [name, *gate.adapters.names]
    pages = {"has_more": False, "first_id": name, "last_id": names[-1]}
    return {"object": "list", "data": [describe_model(gate, each) for each in names], **pages}
