"""Decides how a chat's answers are read, and which grammar they are held to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from headrace.server.refusal import invalid
from headrace.server.text.grammars.lark import Grammar, serialize
from headrace.server.text.parsers.dialect import Dialect
from headrace.server.text.parsers.parser import Parser
from headrace.server.text.parsers.rules import Rules
from headrace.server.text.parsers.turn import Expected, Start
from headrace.server.text.tools import chosen_tools
from headrace.v1 import inference_pb2 as api


@dataclass(frozen=True, slots=True)
class Answer:
    grammar: str | None = None  # a value for `Sampling.grammar`
    stop_ids: frozenset[int] = frozenset()  # these end a turn with calls, as an EOS does
    _parsing: tuple[Dialect, Expected] | None = None

    def new_parser(self) -> Parser | None:
        """None if the whole answer is text."""
        return Parser(*self._parsing) if self._parsing else None


def plan_answer(
    dialect: Dialect,
    chat: api.Chat,
    prompt: Sequence[int],
    constraint: Grammar | None,
    max_reasoning_tokens: int | None,
    eos_ids: Collection[int],
) -> Answer:
    if not (chat.tools or chat.split_reasoning or constraint or max_reasoning_tokens is not None):
        return Answer()
    if chat.tools and not dialect.format.name:
        raise invalid(
            "chat.tools cannot be used: the format of this model's calls was not recognized, and "
            "the server was started without --tool-format"
        )
    continues = chat.continue_final_message and chat.messages[-1].content
    start = Start.MID_TEXT if continues else dialect.start(prompt)
    tools, choice = chosen_tools(chat), chat.tool_choice or "auto"
    parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    if must_call := choice not in ("auto", "none"):
        constraint = None  # it is for text, and this answer has none. Agents send it in every turn
    expected = Expected(
        start,
        tools,
        must_call=must_call,
        parallel=parallel and choice in ("auto", "required"),
        constrained=bool(constraint),
        max_reasoning_tokens=_reasoning_limit(dialect, start, max_reasoning_tokens),
    )
    stop_ids = dialect.stop_ids if chat.tools else frozenset()
    grammar = None
    if (
        constraint
        or expected.max_reasoning_tokens is not None
        or (chat.tools and (choice != "auto" or not parallel))
        or any(tool.enforced for tool in tools.values())
    ):
        rules = Rules(expected, dialect.ids, dialect.prose(eos_ids, not chat.tools), stop_ids)
        turn = dialect.format.turn_rule(rules, dialect.thinking)
        if not constraint:
            grammar = serialize(rules.lark(turn))
        elif turn == rules.content():  # with nothing around it, a schema needs no Lark
            grammar = serialize(constraint)
        else:
            grammar = serialize(rules.lark(turn), answer=constraint)
    # Only with its reasoning split off can the text meet a constraint.
    parses = chat.tools or (dialect.reasons and (chat.split_reasoning or constraint))
    return Answer(grammar, stop_ids, (dialect, expected) if parses else None)


def _reasoning_limit(dialect: Dialect, start: Start, most: int | None) -> int | None:
    """None if there is no reasoning to limit."""
    if most is None:
        return None
    if most < 0:
        raise invalid(f"stopping.max_reasoning_tokens must be at least 0, not {most}")
    if dialect.reasons_in_text:
        reason = "this model's reasoning is not set off by tokens of its own"
        raise invalid(f"stopping.max_reasoning_tokens cannot be honoured: {reason}")
    return most if dialect.reasons and start in (Start.FREE, Start.REASONING) else None
