"""A request's grammar: what it is made of, what it cannot be combined with, and its trial."""

import logging
from collections.abc import Callable, Collection

from headrace.server.refusal import Refusal, Status, invalid
from headrace.server.requests.sampling_options import GenerationConfig
from headrace.server.text.grammars.checker import Checker
from headrace.server.text.grammars.lark import Grammar, JsonSchema, constraint_grammar
from headrace.server.text.grammars.recent import Recent
from headrace.server.text.grammars.vocabulary import make_vocabulary
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api

log = logging.getLogger(__name__)

# Each sample takes its own copy of the grammar to the worker.
_MAX_BYTES_OF_COPIES = 16 << 20
_KEPT_GRAMMARS, _KEPT_GRAMMAR_BYTES = 256, 32 << 10


class RecentGrammars:
    """Callers repeat their constraints, and rewriting a schema is most of a request's admission."""

    def __init__(self) -> None:
        self._grammars = Recent[Grammar](_KEPT_GRAMMARS)  # by constraint

    def __contains__(self, constraint: api.Constraint) -> bool:
        return self._grammars.get(constraint.SerializeToString()) is not None

    def of(self, constraint: api.Constraint) -> Grammar:
        key = constraint.SerializeToString()
        grammar = self._grammars.get(key) or constraint_grammar(constraint)
        text = grammar.text if isinstance(grammar, JsonSchema) else grammar
        if len(key) + len(text) <= _KEPT_GRAMMAR_BYTES:
            self._grammars.keep(key, grammar)
        return grammar


class Constraints:
    """Takes a second or two to make. If the tokenizer does not suit, only grammars are refused."""

    def __init__(self, tokenizer: Tokenizer, config: GenerationConfig) -> None:
        self._checker: Checker | None = None
        try:
            eos_ids = config.eos_ids(tokenizer.eos_token_id)
            self._checker = Checker(
                make_vocabulary(tokenizer.to_json(), tokenizer.marker_ids, eos_ids)
            )
        except ValueError as error:
            self._why_not = f"grammars cannot be used with this model's tokenizer: {error}"
            log.warning("%s", self._why_not)
        self.vocabulary = self._checker.vocabulary if self._checker else None

    def close(self) -> None:
        if self._checker:
            self._checker.close()

    def trial(self, request: api.GenerateRequest, grammar: str) -> Callable[[], None] | None:
        """What must still run, and may refuse, before the engine gets a grammar that is new."""
        chat, constraint = request.chat, request.constraint
        field = "chat.tools" if chat.tools else "stopping.max_reasoning_tokens"
        field = f"constraint.{form}" if (form := constraint.WhichOneof("form")) else field
        if not self._checker:
            raise Refusal(Status.FAILED_PRECONDITION, f"{field} needs a grammar: {self._why_not}")
        if (size := request.n * len(grammar.encode())) > _MAX_BYTES_OF_COPIES:
            what = f"n times the size of the grammar of {field}"
            raise invalid(f"{what} is {size} bytes, but may be at most {_MAX_BYTES_OF_COPIES}")
        schemas = {field: constraint.json_schema} if constraint.json_schema else {}
        for index, tool in enumerate(chat.tools):
            if tool.parameters:
                schemas[f"chat.tools[{index}].parameters"] = tool.parameters
        return self._checker.trial(grammar, field, schemas)


def check_stops(request: api.GenerateRequest, eos_ids: Collection[int]) -> None:
    """A STOP promises that the grammar was met, so nothing else may bring one about."""
    constrained, stopping = request.HasField("constraint"), request.stopping
    if constrained and stopping.stop:
        raise invalid("stopping.stop could cut the answer short of its constraint")
    must_call = request.chat.tool_choice not in ("", "auto", "none")
    if (constrained or must_call) and any(id not in eos_ids for id in stopping.stop_token_ids):
        what = "its constraint" if constrained else "the call that chat.tool_choice demands"
        raise invalid(f"stopping.stop_token_ids could cut the answer short of {what}")
