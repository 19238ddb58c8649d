"""Writes each form of constraint as a Lark grammar, and joins grammars for the engine."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from llguidance import regex_to_lark

from headrace.server.refusal import invalid
from headrace.server.text.grammars.document import check_size
from headrace.server.text.grammars.schema import checked_schema
from headrace.server.text.grammars.vocabulary import hidden_name
from headrace.v1 import inference_pb2 as api

_ONLY_JSON = "start: %json "
_ONLY_REFERENCE = re.compile(r"start: +\(@(\w+)\)")
# Strings, comments and regexes are matched only so that what is in them is passed over.
_LARK_TOKEN = re.compile(
    r"""
      "(?:\\.|[^"\\])*+"? | (?://|\#)[^\n]* | /(?:\\.|[^/\\])*+/? | %llguidance\s*+\{\s*+\}
    | (?P<schema>%json\s*) | (?P<token><(?!\[[\d,*^-]+\]>)[^<>\s]++>)
    | (?P<refused>%llguidance | @ | \b(?:stop|temperature)(?=\s*+=))
    """,
    re.VERBOSE | re.DOTALL,
)


def constraint_lark(constraint: api.Constraint) -> str:
    """A whole grammar, with a `start` rule. To embed it, give it a name in `serialize`."""
    form = constraint.WhichOneof("form")
    if form == "choices":
        check_size(constraint.choices.ByteSize(), "constraint.choices")
    elif form:
        check_size(len(getattr(constraint, form).encode()), f"constraint.{form}")
    match form:
        case "json_schema":
            schema = checked_schema(constraint.json_schema, "constraint.json_schema")
            return _ONLY_JSON + schema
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


def serialize(lark: str, /, **named: str) -> str:
    """A value for `Sampling.grammar`. `lark` may use each of the named grammars as `@name`.

    They stay apart, so a caller's grammar can neither see nor replace the rules around it.
    """
    # llguidance takes 0.6 ms to read any Lark at all, and a first token waits for that.
    if reference := _ONLY_REFERENCE.fullmatch(lark):
        lark, named = named[reference[1]], {}
    others = [{"name": name} | _entry(text) for name, text in named.items()]
    return msgspec.json.encode({"grammars": [_entry(lark), *others]}).decode()


def _entry(lark: str) -> dict[str, Any]:
    if lark.startswith(_ONLY_JSON):
        with contextlib.suppress(ValueError, RecursionError):  # as when more follows the schema
            return {"json_schema": msgspec.json.decode(lark[len(_ONLY_JSON) :], type=msgspec.Raw)}
    return {"lark_grammar": lark}
