"""The fields that chat completions and completions share."""

from typing import Any, ClassVar, Literal

from msgspec import Raw

from headrace.server.http.bodies import ABSENT, Few, Int32, Part, json_text
from headrace.server.http.errors import BadField
from headrace.server.http.options import ANY_OBJECT, Options
from headrace.v1 import inference_pb2 as api

# These serve OpenAI's own billing, storage and caches.
OPENAI_HARMLESS = Options.harmless | {
    *("user", "safety_identifier", "store"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}


class NamedSchema(Part):
    schema: Raw = ABSENT
    name: Raw = ABSENT
    description: Raw = ABSENT
    strict: Raw = ABSENT  # a schema is always enforced


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


def schema_of(kind: str, named: NamedSchema | None, field: str) -> str | None:
    schema = json_text(named.schema) if named else ""
    if (kind == "json_schema") != bool(schema):
        raise BadField(
            field, f"{field} must have a schema if its type is json_schema, and only then"
        )
    return None if kind == "text" else schema or ANY_OBJECT


class StreamOptions(Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Raw = ABSENT


class ChoiceOptions(Options):
    harmless = OPENAI_HARMLESS
    fixed: ClassVar[dict[str, Any]] = Options.fixed | {"best_of": 1}

    n: Int32 | None = None
    max_tokens: Int32 | None = None
    stop: str | Few[str] | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    processed_logprobs: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def choice_request(self, max_tokens: int | None, logprobs: int | None) -> api.GenerateRequest:
        form = self.response_format
        schema = schema_of(form.type, form.json_schema, "response_format") if form else None
        request = self.request(max_tokens, self.stop, schema)
        request.MergeFrom(api.GenerateRequest(n=self.n, logprobs=logprobs))
        if self.processed_logprobs:
            if logprobs is None:
                raise BadField("processed_logprobs", "processed_logprobs needs logprobs")
            request.processed_logprobs = True
        return request
