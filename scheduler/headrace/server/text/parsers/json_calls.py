"""A call as a JSON object of its name and arguments, alone or in a list."""

from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.source import SPACE, Malformed, Source, Steps
from headrace.server.text.parsers.turn import Turn
from headrace.server.text.parsers.values import JsonReader, decoded
from headrace.server.text.tools import Tool


def read_call(turn: Turn) -> Steps[None]:
    """The keys may come in any order. The caller ends the call."""
    source, reader = turn.source, JsonReader(turn.source)
    tool, held, seen = None, "{}", set()
    yield from source.expect("{")
    while True:
        key = decoded((yield from reader.whole_value()))
        key = "arguments" if key == "parameters" else key
        if not isinstance(key, str) or key in seen:
            raise Malformed
        seen.add(key)
        yield from source.expect(":")
        if key == "arguments" and tool and (yield from source.is_at("{", after_space=True)):
            yield from reader.arguments(tool.parameters, turn.add_arguments)
            held = ""
        elif key == "arguments":
            held = yield from reader.whole_value()
        elif key == "name":
            tool = turn.begin_call(str(decoded((yield from reader.whole_value()))))
        else:
            yield from reader.whole_value()
        yield from source.span(SPACE)
        if not (yield from source.accept(",")):
            break
    yield from source.expect("}")
    if not tool:
        raise Malformed
    if held:
        yield from _read_held(held, tool, turn)


def _read_held(held: str, tool: Tool, turn: Turn) -> Steps[None]:
    """For arguments that came before the name, or as a string of JSON as in OpenAI's API."""
    source, value = Source(), decoded(held)
    source.feed(held if isinstance(value, dict) else str(value or "{}"))
    source.ended = True
    yield from JsonReader(source).arguments(tool.parameters, turn.add_arguments)
    yield from source.expect_close()


def read_list(turn: Turn, opens: str) -> Steps[None]:
    source = turn.source
    yield from source.expect(opens)
    yield from source.span(SPACE)
    listed = yield from source.accept("[")
    while True:
        yield from read_call(turn)
        turn.end_call()
        if not (listed and (yield from source.is_at(",", after_space=True))):
            break
        yield from source.expect(",")
    if listed:
        yield from source.expect_close("]")
        source.take()


def call_rule(rules: Rules, tools: list[Tool], key: str = "arguments", end: str = '"}"') -> str:
    return rules.either(
        " ".join([rules.text(f'{{"name": "{tool.name}", "{key}": '), rules.arguments(tool), end])
        for tool in tools
    )


def list_rule(call: str, parallel: bool) -> str:
    """What follows the opening marker."""
    more = f'(", " {call})*' if parallel else ""
    return f'" "? "[" {call} {more} "]"'
