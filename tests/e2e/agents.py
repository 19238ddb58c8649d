"""What the tests of agents' clients share: a tool, a schema, and a model that can call tools."""

import json
from typing import Literal

from pydantic import BaseModel

from tests.e2e.serving import ROOT, lacking

QWEN_MARKERS = [
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    *("<think>", "</think>"),
]


class Weather(BaseModel, extra="forbid"):
    """The weather in a city."""

    city: Literal["Oslo", "Tromsø"]
    metric: bool


SCHEMA = Weather.model_json_schema()
FUNCTION = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
ANTHROPIC_TOOL = {"name": "weather", "description": "Tells the weather.", "input_schema": SCHEMA}
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}


def qwen_template(name):
    path = ROOT / ".venv" / "packers" / "trl" / "chat_templates" / f"{name}.jinja"
    return path if path.exists() else lacking("TRL's chat templates, which `make test` fetches")


def with_qwen_markers(checkpoint, folder):
    """SmolLM2, with Qwen's markers in place of the special tokens that it has for code."""
    unused = [
        "<repo_name>",
        "<reponame>",
        "<file_sep>",
        "<filename>",
        "<gh_stars>",
        "<issue_start>",
    ]
    for file in checkpoint.iterdir():
        if file.suffix != ".json":
            (folder / file.name).symlink_to(file)
            continue
        text = file.read_text()
        for old, new in zip(unused, QWEN_MARKERS, strict=True):
            text = text.replace(json.dumps(old), json.dumps(new))
        (folder / file.name).write_text(text)
    return folder
