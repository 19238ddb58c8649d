"""Validates a request and makes token ids of it. Behind this gate, every value is trusted."""

import random
import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import structs

from headrace.server.refusal import PromptTooLong, Refusal, Status, invalid
from headrace.server.requests.adapter_slots import AdapterSlots
from headrace.server.requests.admitted import Admitted, unpacked
from headrace.server.requests.constraints import Constraints, RecentGrammars, check_stops
from headrace.server.requests.sampling_options import GenerationConfig, check_ranges
from headrace.server.settings import ServerSettings
from headrace.server.text.answer import Answer
from headrace.server.text.encoder import TooManyTokens
from headrace.server.text.grammars.lark import Grammar, serialize
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.errors import StartupError
from headrace.wire.plan import (
    MAX_LOGIT_BIASES,
    MAX_STOP_IDS,
    MIN_TEMPERATURE,
    TOKEN_TYPECODE,
    Capacity,
    Sampling,
)

MAX_LABEL_BYTES = 256
MAX_SAMPLES = 128
_MAX_BIAS = 100
# These bound the time for which one request can hold the interpreter lock.
_MAX_MESSAGES = 4096
_MAX_VARIABLES_BYTES = 256 << 10
_ROLE = re.compile(r"[A-Za-z0-9_-]{1,64}")

ModelRequest = api.GenerateRequest | api.ScoreRequest | api.EmbedRequest


class Gate:
    """Raises a Refusal for whatever is wrong. Safe to call from any thread."""

    def __init__(
        self,
        settings: ServerSettings,
        max_logprobs: int,
        capacity: Capacity,
        tokenizer: Tokenizer,
        config: GenerationConfig,
        constraints: Constraints | None = None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.adapters = adapters or AdapterSlots(settings.model_name)
        self._settings = settings
        self.max_logprobs = max_logprobs
        self.capacity = capacity
        self.tokenizer = tokenizer
        self.defaults = config.defaults
        self.tool_format = tokenizer.tool_format
        self._constraints, self._grammars = constraints, RecentGrammars()
        # A grammar has matched a token's every byte, so no first space may be dropped.
        self._mid_text = tokenizer.encode("a", False)
        # An id outside the vocabulary can never be drawn.
        listed = config.eos_ids(tokenizer.eos_token_id)
        self.eos_ids = frozenset(id for id in listed if 0 <= id < capacity.vocab_size)
        if len(self.eos_ids) > MAX_STOP_IDS:
            raise StartupError(f"the checkpoint has more than {MAX_STOP_IDS} eos_token_id values")

    def check_model(self, name: str) -> None:
        self.adapters.find(name)

    def check_labels(self, request: ModelRequest) -> None:
        self.check_model(request.model)
        for field in ("cache_salt", "request_id"):
            size = len(getattr(request, field).encode())
            check_range(f"the length of {field} in bytes", size, 0, MAX_LABEL_BYTES)

    def is_quick(self, request: api.GenerateRequest) -> bool:
        """Whether admitting it takes less time than handing it to a thread would."""
        return request.HasField("token_ids") and (
            not request.HasField("constraint") or request.constraint in self._grammars
        )

    def admit(self, request: api.GenerateRequest) -> Admitted:
        # The prompt comes last, so that a mistake elsewhere costs no tokenizing.
        self.check_labels(request)
        stopping = request.stopping
        if stopping.HasField("max_tokens") and stopping.max_tokens < 1:
            raise invalid(f"stopping.max_tokens must be at least 1, not {stopping.max_tokens}")
        sampling = self._sampling(request)
        stop_strings = self._stop_strings(stopping)
        is_constrained = request.HasField("constraint")
        constraint = self._grammars.of(request.constraint) if is_constrained else None
        if stopping.HasField("max_reasoning_tokens") and not request.HasField("chat"):
            raise invalid("stopping.max_reasoning_tokens needs a chat as the prompt")
        prompt = self.prompt(request)

        room = self.capacity.max_sequence_len - len(prompt)
        wanted = stopping.max_tokens or room
        check_range("stopping.min_tokens", stopping.min_tokens, 0, wanted)
        if stopping.min_tokens:
            sampling = structs.replace(sampling, min_tokens=min(stopping.min_tokens, room))
        packed, eos_ids = prompt.tobytes(), self.eos_ids
        ids = unpacked(packed)
        answer = self._answer(request, ids, constraint)
        if answer and answer.stop_ids:
            eos_ids |= answer.stop_ids
            sampling = structs.replace(sampling, stop_ids=self._stop_ids(stopping, eos_ids))
        check_stops(request, eos_ids)
        trial = None
        if grammar := answer.grammar if answer else constraint and serialize(constraint):
            if not self._constraints:
                raise Refusal(Status.FAILED_PRECONDITION, "this server follows no grammars")
            trial = self._constraints.trial(request, grammar)
            sampling = structs.replace(sampling, grammar=grammar)
        is_new_text = answer and not request.chat.continue_final_message
        return Admitted(
            prompt=packed,
            prompt_tokens=len(prompt),
            text_follows=self._mid_text if constraint else () if is_new_text else ids,
            max_tokens=min(wanted, room),
            sampling=sampling,
            stop_strings=stop_strings,
            eos_ids=eos_ids,
            priority=request.priority,
            cache_salt=request.cache_salt,
            n=sample_count(request),
            answer=answer,
            trial=trial,
            model=request.model,
        )

    def encode_chat(self, chat: api.Chat, most: int | None = None) -> list[int]:
        if self.tokenizer.chat is None:
            reason = "this model has no chat template that works: send text or token_ids"
            raise Refusal(Status.FAILED_PRECONDITION, reason)
        check_range("the number of chat.messages", len(chat.messages), 1, _MAX_MESSAGES)
        size = chat.template_variables.ByteSize()
        check_range("the size of chat.template_variables in bytes", size, 0, _MAX_VARIABLES_BYTES)
        for index, message in enumerate(chat.messages):
            if not _ROLE.fullmatch(message.role):
                raise invalid(
                    f"chat.messages[{index}].role must be 1 to 64 letters, digits, '_' or '-'",
                    quote=message.role,
                )
        return self.tokenizer.chat.encode(chat, most)

    def checked_ids(self, field: str, ids: Sequence[int]) -> np.ndarray:
        packed = np.asarray(ids, dtype=TOKEN_TYPECODE)
        if len(packed):
            for extreme in (packed.min(), packed.max()):
                check_range(f"each id in {field}", int(extreme), 0, self.capacity.vocab_size - 1)
        return packed

    def _answer(
        self, request: api.GenerateRequest, prompt: Sequence[int], constraint: Grammar | None
    ) -> Answer | None:
        if not (request.HasField("chat") and self.tokenizer.chat):
            return None
        stopping = request.stopping
        most = stopping.max_reasoning_tokens if stopping.HasField("max_reasoning_tokens") else None
        return self.tokenizer.chat.answer(request.chat, prompt, constraint, most, self.eos_ids)

    def _sampling(self, request: api.GenerateRequest) -> Sampling:
        given = {field.name: value for field, value in request.sampling.ListFields()}
        values = self.defaults | given
        try:
            check_ranges(values)
        except ValueError as error:
            raise invalid(f"sampling.{error}") from None
        if biases := values.get("logit_bias"):
            values["logit_bias"] = self._logit_bias(biases)
        values.setdefault("seed", random.getrandbits(64))
        if values["temperature"] < MIN_TEMPERATURE:
            values["temperature"] = 0.0
        if values["top_k"] >= self.capacity.vocab_size:
            values["top_k"] = 0
        check_range("logprobs", request.logprobs, 0, self.max_logprobs)
        logprobs = min(request.logprobs, self.capacity.vocab_size)
        has_logprobs = request.HasField("logprobs") or request.processed_logprobs
        return Sampling(
            **values,
            stop_ids=self._stop_ids(request.stopping, self.eos_ids),
            logprobs=logprobs if has_logprobs else None,
            processed_logprobs=request.processed_logprobs,
            prompt_logprobs=request.prompt_logprobs,
        )

    def _logit_bias(self, biases: Mapping[int, float]) -> tuple[tuple[int, float], ...]:
        check_range("the number of ids in sampling.logit_bias", len(biases), 0, MAX_LOGIT_BIASES)
        self.checked_ids("sampling.logit_bias", [*biases])
        for id, bias in biases.items():
            check_range(f"sampling.logit_bias[{id}]", bias, -_MAX_BIAS, _MAX_BIAS)
        return tuple(sorted(biases.items()))

    def _stop_ids(self, stopping: api.Stopping, eos_ids: frozenset[int]) -> tuple[int, ...]:
        ids = set() if stopping.ignore_eos else {*eos_ids}
        if own := stopping.stop_token_ids:
            # With `min_tokens`, some token must be left to draw.
            most = min(MAX_STOP_IDS, self.capacity.vocab_size - 1) - len(ids)
            check_range("the number of stopping.stop_token_ids", len(own), 0, most)
            ids.update(self.checked_ids("stopping.stop_token_ids", own).tolist())
        return tuple(sorted(ids))

    def _stop_strings(self, stopping: api.Stopping) -> list[str]:
        most, longest = self._settings.max_stop_strings, self._settings.max_stop_bytes
        check_range("the number of stopping.stop strings", len(stopping.stop), 0, most)
        for index, stop in enumerate(stopping.stop):
            size = len(stop.encode())
            check_range(f"the length of stopping.stop[{index}] in bytes", size, 1, longest)
        return list(stopping.stop)

    def prompt(self, request: api.GenerateRequest | api.ScoreRequest) -> np.ndarray:
        if not (field := request.WhichOneof("prompt")):
            raise invalid("a prompt is required: set text, token_ids or chat")
        most = self.capacity.max_sequence_len - 1
        ids: Sequence[int] = request.token_ids.ids
        try:
            if field == "chat":
                ids = self.encode_chat(request.chat, most)
            elif text := request.text:
                ids = self.tokenizer.encode(text, most=most)
        except TooManyTokens:
            raise self.too_long(field, f"more than {most}") from None
        return self.checked_prompt(field, ids)

    def checked_prompt(self, field: str, ids: Sequence[int]) -> np.ndarray:
        if not ids:
            raise invalid(f"the prompt in {field} is empty")
        if len(ids) >= self.capacity.max_sequence_len:
            raise self.too_long(field, str(len(ids)))
        prompt = self.checked_ids(field, ids)
        if kind := self.tokenizer.media.find(prompt):
            reason = f"the prompt in {field} holds {kind}, but only text is served"
            raise Refusal(Status.UNIMPLEMENTED, reason)
        return prompt

    def too_long(self, field: str, count: str) -> Refusal:
        capacity = self.capacity
        limit = "context" if capacity.max_sequence_len == capacity.max_model_len else "KV pool"
        return PromptTooLong(
            f"the prompt in {field} has {count} tokens, but the {limit} has room for at "
            f"most {capacity.max_sequence_len - 1} before an answer"
        )


def sample_count(request: api.GenerateRequest) -> int:
    if request.HasField("n"):
        check_range("n", request.n, 1, MAX_SAMPLES)
    return request.n or 1


def check_range(what: str, value: float, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise invalid(f"{what} must be from {lowest} to {highest}, not {value}")
