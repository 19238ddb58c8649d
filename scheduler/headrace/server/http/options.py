"""The fields that every API takes: sampling, stopping, and vLLM's extensions."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Raw

from headrace.server.http.bodies import ABSENT, Body, Few, Int32, Part, json_text, parse
from headrace.server.http.errors import BadField
from headrace.v1 import inference_pb2 as api

ANY_OBJECT = '{"type": "object"}'
_SAMPLING = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class StructuredOutputs(Part):
    json: Raw = ABSENT
    regex: str | None = None
    choice: Annotated[list[str], Meta(max_length=1 << 16)] | None = None
    grammar: str | None = None
    json_object: bool | None = None


class Options(Body):
    fixed: ClassVar[dict[str, Any]] = {
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "include_stop_str_in_output": False,
        "use_beam_search": False,
        "length_penalty": 1,
        "bad_words": [],
    }
    harmless = frozenset({"metadata", "service_tier", "guided_decoding_backend"})

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63))] | None = None
    logit_bias: Annotated[dict[Int32, float], Meta(max_length=4096)] | None = None
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Few[Int32] | None = None
    priority: Int32 | None = None
    cache_salt: str = ""
    request_id: str = ""
    structured_outputs: StructuredOutputs | None = None
    guided_json: Raw = ABSENT
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], Meta(max_length=1 << 16)] | None = None
    guided_grammar: str | None = None

    def request(
        self, max_tokens: int | None, stop: str | list[str] | None, schema: str | None
    ) -> api.GenerateRequest:
        """A request that lacks only its prompt. The arguments are what each API names its way."""
        sampling = api.Sampling(
            **{name: getattr(self, name) for name in _SAMPLING},
            top_k=0 if self.top_k == -1 else self.top_k,
            seed=None if self.seed is None else self.seed % (1 << 64),
            logit_bias=self.logit_bias,
        )
        stopping = api.Stopping(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            stop=[stop] if stop and isinstance(stop, str) else stop or (),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )
        return api.GenerateRequest(
            model=self.model,
            sampling=sampling,
            stopping=stopping,
            constraint=self._constraint(schema),
            priority=self.priority,
            cache_salt=self.cache_salt,
            request_id=self.request_id,
        )

    def _constraint(self, schema: str | None) -> api.Constraint | None:
        new = self.structured_outputs or StructuredOutputs()
        forms: list[tuple[str, str, Any]] = [
            ("the answer's format", "json_schema", schema),
            ("structured_outputs.json", "json_schema", _schema(new.json)),
            ("structured_outputs.json_object", "json_schema", new.json_object and ANY_OBJECT),
            ("structured_outputs.regex", "regex", new.regex),
            ("structured_outputs.choice", "choices", new.choice),
            ("structured_outputs.grammar", "grammar", new.grammar),
            ("guided_json", "json_schema", _schema(self.guided_json)),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choices", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        match [each for each in forms if each[2] not in (None, False)]:
            case [(_, "choices", values)]:
                return api.Constraint(choices=api.Choices(values=values))
            case [(_, form, value)]:
                return api.Constraint(**{form: value})
            case [(first, _, _), (second, _, _), *_]:
                raise BadField(second, f"an answer has one constraint, not {first} and {second}")
        return None


def _schema(value: Raw) -> str | None:
    """vLLM takes a schema as an object, or as a string that holds one."""
    text = json_text(value)
    return parse(value, str) if text.startswith('"') else text or None
