"""Writes each form of constraint as a Lark grammar, and joins grammars for the engine."""

import json

from llguidance import regex_to_lark

from headrace.server.refusal import invalid
from headrace.server.text.grammars.schema import checked_schema
from headrace.v1 import inference_pb2 as api


def constraint_lark(constraint: api.Constraint) -> str:
    """A whole grammar, with a `start` rule. To embed it, give it a name in `serialize`."""
    match constraint.WhichOneof("form"):
        case "json_schema":
            schema = checked_schema(constraint.json_schema, "constraint.json_schema")
            return f"start: %json {schema}"
        case "regex":
            return f"start: /{regex_to_lark(constraint.regex, 'dw')}/"
        case "grammar":
            return constraint.grammar
        case "choices" if constraint.choices.values:
            return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, constraint.choices.values))
        case "choices":
            raise invalid("constraint.choices.values must have at least one value")
    raise invalid("constraint is empty: set json_schema, regex, grammar or choices")


def literal(text: str) -> str:
    """The Lark string that matches exactly `text`."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def serialize(lark: str, /, **named: str) -> str:
    """A value for `Sampling.grammar`. `lark` may use each of the named grammars as `@name`.

    They stay apart, so a caller's grammar can neither see nor replace the rules around it.
    """
    others = [{"name": name, "lark_grammar": text} for name, text in named.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *others]}, ensure_ascii=False)
