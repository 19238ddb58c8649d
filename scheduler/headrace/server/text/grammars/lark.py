"""Writes each form of constraint as Lark or as a schema, and joins grammars for the engine."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

from headrace.server.refusal import invalid
from headrace.server.text.grammars.document import check_size
from headrace.server.text.grammars.schema import checked_schema
from headrace.server.text.grammars.vocabulary import hidden_name
from headrace.v1 import inference_pb2 as api

_LEVELS_AROUND = 3  # of objects and arrays, in which `serialize` puts a schema
# Strings, comments and regexes are matched only so that what is in them is passed over.
_LARK_TOKEN = re.compile(
    r"""
      "(?:\\.|[^"\\])*+"? | (?://|\#)[^\n]* | /(?:\\.|[^/\\])*+/? | %llguidance\s*+\{\s*+\}
    | (?P<schema>%json\s*) | (?P<token><(?!\[[\d,*^-]+\]>)[^<>\s]++>)
    | (?P<refused>%llguidance | @ | \b(?:stop|temperature)(?=\s*+=))
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """Kept out of Lark: llguidance takes 0.6 ms to read any, and a first token waits for that."""

    text: str  # from `checked_schema`


Grammar = str | JsonSchema  # a string is Lark, with a `start` rule


def constraint_grammar(constraint: api.Constraint) -> Grammar:
    """A whole grammar. To embed it, give it a name in `serialize`."""
    form = constraint.WhichOneof("form")
    if form == "choices":
        check_size(constraint.choices.ByteSize(), "constraint.choices")
    elif form:
        check_size(len(getattr(constraint, form).encode()), f"constraint.{form}")
    match form:
        case "json_schema":
            field = "constraint.json_schema"
            return JsonSchema(checked_schema(constraint.json_schema, field, _LEVELS_AROUND))
        case "regex" | "grammar" if not getattr(constraint, form):
            raise invalid(f"constraint.{form} is empty")
        case "regex":
            return f"start: /{regex_to_lark(constraint.regex, 'dw')}/"
        case "grammar":
            return "".join(_checked_lark(constraint.grammar))
        case "choices" if constraint.choices.values:
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, constraint.choices.values))
        case "choices":
            raise invalid("constraint.choices.values must have at least one value")
    raise invalid("constraint is empty: set json_schema, regex, grammar or choices")


def literal(text: str) -> str:
    """The Lark string that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _checked_lark(lark: str) -> Iterator[str]:
    """A caller's grammar in pieces, with its schemas rewritten and its lines numbered as before."""
    at = 0
    while token := _LARK_TOKEN.search(lark, at):
        yield lark[at : token.start()]
        at = token.end()
        if token["refused"]:  # these would backtrack, go unheeded, or reach into our grammars
            raise invalid(f'constraint.grammar: "{token[0]}" is not supported')
        yield hidden_name(token[0]) if token["token"] else token[0]
        if token["schema"]:
            try:
                _, at = json.JSONDecoder().raw_decode(lark, at)
            except (ValueError, RecursionError) as error:
                raise invalid(f"constraint.grammar: %json is malformed: {error}") from None
            text = lark[token.end() : at]
            schema = checked_schema(text, "a %json in constraint.grammar")
            yield "{" + "\n" * text.count("\n") + schema[1:]
    yield lark[at:]


def serialize(grammar: Grammar, /, **named: Grammar) -> str:
    """A value for `Sampling.grammar`. Lark may use each of the named grammars as `@name`.

    They stay apart, so a caller's grammar can neither see nor replace the rules around it.
    """
    others = [{"name": name} | _entry(each) for name, each in named.items()]
    return msgspec.json.encode({"grammars": [_entry(grammar), *others]}).decode()


def _entry(grammar: Grammar) -> dict[str, Any]:
    if isinstance(grammar, JsonSchema):
        return {"json_schema": msgspec.Raw(grammar.text.encode())}
    return {"lark_grammar": grammar}
