"""Embed: each input becomes a prompt, and the engine's pooled states become vectors."""

from typing import NamedTuple

import numpy as np

from headrace.server.refusal import PromptTooLong, Refusal, Status, invalid, unavailable
from headrace.server.requests.admitted import Admitted
from headrace.server.requests.answers import Answers
from headrace.server.requests.embedding_modules import read_modules
from headrace.server.requests.gate import Gate, check_range
from headrace.server.text.encoder import TooManyTokens
from headrace.v1 import inference_pb2 as api
from headrace.wire.errors import StartupError
from headrace.wire.plan import Sampling

_MAX_INPUTS = 2048
_LEAST_NORM = 1e-12  # as in torch's `normalize`


class Vectors(NamedTuple):
    rows: np.ndarray  # float32 [inputs, dimensions]
    usage: api.Usage
    weights_version: str


class Embedder:
    """A model with a head is served even if its modules cannot be, and then refuses only Embed."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self.dimensions, self._obstacle = 0, ""
        try:
            self._modules = read_modules(gate.tokenizer.folder)
            self.dimensions = gate.capacity.hidden_size
        except StartupError as error:
            if not gate.capacity.has_head:
                raise
            # Callers have no business with the server's paths.
            self._obstacle = str(error).replace(f"{gate.tokenizer.folder}/", "")

    def check(self, request: api.EmbedRequest) -> int:
        """All that needs no tokenizing. Returns the size of its vectors."""
        if self._obstacle:
            raise Refusal(Status.FAILED_PRECONDITION, f"this model cannot embed: {self._obstacle}")
        check_range("the number of inputs", len(request.inputs), 1, _MAX_INPUTS)
        if request.HasField("dimensions"):
            check_range("dimensions", request.dimensions, 1, self.dimensions)
        return request.dimensions or self.dimensions

    def admit(self, request: api.EmbedRequest) -> list[Admitted]:
        sampling = Sampling(pooling=self._modules.pooling)
        rest = sampling, request.priority, request.cache_salt, request.model
        return [
            Admitted.without_answer(self._prompt(each, f"inputs[{index}]"), *rest)
            for index, each in enumerate(request.inputs)
        ]

    def vectors(self, answers: Answers, dimensions: int) -> Vectors:
        version, *others = {each.weights_version for each in answers.generations}
        if others:
            raise unavailable("the weights changed between the inputs, so send them again")
        pooled = (np.frombuffer(each.embedding, np.float32) for each in answers.generations)
        rows = np.stack([each[:dimensions] for each in pooled])
        if not np.isfinite(rows).all():
            raise Refusal(Status.INTERNAL, "the model's states for this request are not finite")
        if self._modules.normalizes:
            rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=_LEAST_NORM)
        return Vectors(rows, answers.usage(), version)

    def _prompt(self, given: api.EmbedInput, field: str) -> np.ndarray:
        gate, modules, ids = self._gate, self._modules, [*given.token_ids.ids]
        if not (ids or given.text):
            raise invalid(f"{field} is empty")
        most = min(gate.capacity.max_sequence_len - 1, modules.max_tokens)
        too_long = PromptTooLong(f"{field} has more than the {most} tokens that an input may have")
        try:
            ids = ids or gate.tokenizer.encode(modules.prefix + given.text, most=most)
        except TooManyTokens:
            raise too_long from None
        if len(ids) > most:
            raise too_long
        return gate.checked_prompt(field, ids)
