"""Finds out at start-up what a chat template can do."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from headrace.wire.errors import StartupError
from headrace.wire.text_file import read_text

PROBE = "headrace_probe"
_PARAMETERS = {"type": "object", "properties": {}}
_TOOL = {
    "type": "function",
    "function": {"name": PROBE, "description": "", "parameters": _PARAMETERS},
}


def replace_template(loaded: Any, file: Path) -> None:
    loaded.chat_template = read_text(file)
    if cause := fault(loaded, tools=None):
        raise StartupError(f"--chat-template {file}: {cause}")
    if not _shows_probe(loaded, PROBE, tools=None):
        raise StartupError(f"--chat-template {file} is not a Jinja template that shows `messages`")


def template_text(loaded: Any) -> str:
    """A checkpoint may have a second template, for chats with tools. Then this is that one."""
    try:
        return str(loaded.get_chat_template(tools=[]))
    except ValueError:
        return ""


def shows_tools(loaded: Any) -> bool:
    return _shows_probe(loaded, "", tools=[_TOOL])


def fault(loaded: Any, tools: list[Any] | None) -> str | None:
    """What is wrong with the template that these tools select, whatever the messages are."""
    try:
        loaded.get_chat_template(tools=tools)
    except ValueError:
        return "none of the model's chat templates is named default"
    try:
        _render(loaded, "", tools)
    except TemplateSyntaxError as error:
        return f"the model's chat template does not compile: line {error.lineno}: {error.message}"
    except Exception:  # it runs, and may well accept other chats than this one
        return None
    return None


def _shows_probe(loaded: Any, content: str, tools: list[Any] | None) -> bool:
    try:
        return PROBE in _render(loaded, content, tools)
    except Exception:  # it may well accept other chats than this one
        return tools is None or "tools" in template_text(loaded)


def _render(loaded: Any, content: str, tools: list[Any] | None) -> str:
    messages = [{"role": "user", "content": content}]
    return str(loaded.apply_chat_template(messages, tools=tools, tokenize=False))
