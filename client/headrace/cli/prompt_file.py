"""A benchmark's own prompts, as JSON lines."""

from pathlib import Path
from typing import Any

import msgspec

from headrace.cli.parser import CommandError, UsageError
from headrace.client import Client, HeadraceError
from headrace.client.chats import Message, text_of
from headrace.wire.text_file import read_text

Prompts = dict[str, str | list[Message]]  # by file name and line number


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None  # null in a turn that only called a tool


class _Line(msgspec.Struct):
    """The prompt of an OpenAI request."""

    prompt: str | None = None
    messages: list[_Message] | None = None


def read_prompts(file: Path) -> Prompts:
    prompts: Prompts = {}
    for number, text in enumerate(read_text(file).split("\n"), start=1):
        if not text.strip():
            continue
        where = f"{file}, line {number}"
        try:
            line = msgspec.json.decode(text, type=_Line)
            chat = [Message(role=m.role, content=text_of(m.content)) for m in line.messages or ()]
        except (msgspec.DecodeError, TypeError, ValueError) as error:
            raise UsageError(f"{where}: {error}") from None
        if not (prompt := line.prompt or chat) or (line.prompt and chat):
            raise UsageError(f'{where}: give either "prompt" or "messages"')
        prompts[where] = prompt
    if not prompts:
        raise UsageError(f"{file} has no prompts")
    return prompts


def tokenize_prompts(prompts: Prompts, client: Client, most_tokens: int) -> list[list[int]]:
    tokenized = []
    for where, prompt in prompts.items():
        try:
            tokenized.append(ids := client.tokenize(prompt, timeout_s=30))
        except HeadraceError as error:
            raise CommandError(f"{where}: {error.details}") from None
        if len(ids) > most_tokens:
            raise CommandError(
                f"{where} has {len(ids)} tokens, and beside --output-tokens the server has room "
                f"for {max(most_tokens, 0)}"
            )
    return tokenized
