"""Translates between the messages of vLLM's gRPC service and our own."""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from headrace.server.refusal import Refusal, Status, invalid
from headrace.server.requests.generation import FINISH_REASONS, Generation
from headrace.v1 import inference_pb2 as api

_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
_SAMPLING_FIELDS = {*api.Sampling.DESCRIPTOR.fields_by_name}
_STOPPING_FIELDS = {"max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"}
# These shape the text, and no text is sent: the caller makes it from the ids.
_TEXT_FIELDS = {
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "include_stop_str_in_output",
}
_PARAMS_FIELDS = _SAMPLING_FIELDS | _STOPPING_FIELDS | _TEXT_FIELDS
_PARAMS_FIELDS |= {"n", "logprobs", "prompt_logprobs", "json_object", "choice"}
# These have our names. The last always holds, since the prompt is not a chat.
_PARAMS_FIELDS |= {"json_schema", "regex", "grammar", "grammar_from_first_token"}
# In vLLM's API an unset option is off, while in ours it takes the checkpoint's default.
_OFF = dict.fromkeys(_SAMPLING_FIELDS - {"seed", "logit_bias"}, 0)
_OFF |= {"temperature": 1, "top_p": 1, "repetition_penalty": 1}


def _unimplemented(what: str) -> Refusal:
    return Refusal(Status.UNIMPLEMENTED, f"Headrace does not implement {what}")


def our_request(request: vllm.GenerateRequest) -> api.GenerateRequest:
    params = request.sampling_params
    _refuse_others(request, _REQUEST_FIELDS)
    _refuse_others(params, _PARAMS_FIELDS)
    if params.prompt_logprobs:
        raise _unimplemented("prompt_logprobs other than 0")
    given = {field.name: value for field, value in params.ListFields()}
    if "seed" in given:
        given["seed"] %= 1 << 64
    sampling: dict[str, Any] = _OFF | {k: given[k] for k in given.keys() & _SAMPLING_FIELDS}
    try:
        ours = api.GenerateRequest(
            sampling=api.Sampling(**sampling),
            stopping=api.Stopping(**{k: given[k] for k in given.keys() & _STOPPING_FIELDS}),
            constraint=_constraint(params),
            n=params.n or None,
            logprobs=given.get("logprobs"),
            prompt_logprobs="prompt_logprobs" in given,
            request_id=request.request_id,
        )
        if request.HasField("text"):
            ours.text = request.text
        else:
            ours.token_ids.CopyFrom(api.TokenIds(ids=request.tokenized.input_ids))
    except (OverflowError, ValueError):  # theirs are unsigned
        raise invalid(
            "token ids, top_k, n, min_tokens and max_tokens must be below 2**31"
        ) from None
    return ours


def _constraint(params: vllm.SamplingParams) -> api.Constraint | None:
    match form := params.WhichOneof("constraint"):
        case "json_schema" | "regex" | "grammar":
            return api.Constraint(**{form: getattr(params, form)})
        case "choice":
            return api.Constraint(choices=api.Choices(values=params.choice.choices))
    return api.Constraint(json_schema='{"type": "object"}') if params.json_object else None


def chunk(response: api.GenerateResponse, generation: Generation) -> vllm.GenerateResponse:
    return vllm.GenerateResponse(
        chunk=vllm.GenerateStreamChunk(
            index=response.index,
            token_ids=response.token_ids,
            prompt_tokens=generation.request.prompt_tokens,
            completion_tokens=len(response.token_ids),
            cached_tokens=generation.cached_tokens,
            output_logprobs=_output_logprobs(response),
            input_logprobs=_input_logprobs(response, generation),
        )
    )


def complete(
    last: api.GenerateResponse, generation: Generation, output_ids: list[int]
) -> vllm.GenerateResponse:
    return vllm.GenerateResponse(
        complete=vllm.GenerateComplete(
            index=last.index,
            output_ids=output_ids,
            finish_reason=FINISH_REASONS[last.finish_reason],
            prompt_tokens=generation.request.prompt_tokens,
            completion_tokens=last.usage.output_tokens,
            cached_tokens=generation.cached_tokens,
            output_logprobs=_output_logprobs(last),
            input_logprobs=_input_logprobs(last, generation),
            matched_token_id=last.stop_token_id if last.HasField("stop_token_id") else None,
            matched_stop_str=last.stop_string or None,
        )
    )


def _refuse_others(message: Message, known: set[str]) -> None:
    for field, _ in message.ListFields():
        if field.name not in known:
            raise _unimplemented(field.name)
    # A newer caller may send fields that our copy of the protocol has no name for.
    if len(unknown := UnknownFieldSet(message)):
        raise _unimplemented(f"field {unknown[0].field_number} of {message.DESCRIPTOR.name}")


def _output_logprobs(response: api.GenerateResponse) -> vllm.OutputLogProbs | None:
    if not response.logprobs:
        return None
    return vllm.OutputLogProbs(
        token_ids=response.token_ids,
        token_logprobs=[each.logprob for each in response.logprobs],
        top_logprobs=[
            vllm.TopLogProbs(values=each.top_logprobs, token_ids=each.top_token_ids)
            for each in response.logprobs
        ],
    )


def _input_logprobs(
    response: api.GenerateResponse, generation: Generation
) -> vllm.InputLogProbs | None:
    if not response.prompt_logprobs:
        return None
    values = [vllm.InputTokenLogProb(value=each) for each in [None, *response.prompt_logprobs]]
    return vllm.InputLogProbs(token_logprobs=values, token_ids=generation.request.prompt_ids)
