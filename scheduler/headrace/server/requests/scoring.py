"""Score: a context and a continuation become one prompt, of which only the end is scored."""

import numpy as np

from headrace.server.refusal import invalid
from headrace.server.requests.admitted import Admitted
from headrace.server.requests.answers import Answers
from headrace.server.requests.gate import Gate
from headrace.server.text.encoder import TooManyTokens
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.plan import Sampling

# A character for private use, which a vocabulary does not join to what follows it.
_ANCHOR = "\U0010fffd"


def admit_score(gate: Gate, request: api.ScoreRequest) -> Admitted:
    gate.check_labels(request)
    if not (field := request.WhichOneof("continuation")):
        raise invalid("a continuation is required: set continuation_text or continuation_ids")
    context, most = gate.prompt(request), gate.capacity.max_sequence_len - 1
    both, ids = f"{request.WhichOneof('prompt')} and {field}", [*request.continuation_ids.ids]
    if text := request.continuation_text:
        try:
            ids = encode_mid_text(gate.tokenizer, text, most)
        except TooManyTokens:
            raise gate.too_long(both, f"more than {most}") from None
    if (length := len(context) + len(ids)) > most:
        raise gate.too_long(both, str(length))
    prompt = np.concatenate([context, gate.checked_prompt(field, ids)])
    sampling = Sampling(prompt_logprobs=True, first_scored=len(context))
    rest = request.priority, request.cache_salt, request.model
    return Admitted.without_answer(prompt, sampling, *rest)


def encode_mid_text(tokenizer: Tokenizer, text: str, most: int) -> list[int]:
    """Without the space that some tokenizers, such as SentencePiece, put before a whole text."""
    probe = b"".join(map(tokenizer.token_bytes, tokenizer.encode("a", False)))
    if not probe.startswith(b" "):
        return tokenizer.encode(text, False, most)
    anchor, ids = tokenizer.encode(_ANCHOR, False), tokenizer.encode(_ANCHOR + text, False, most)
    if ids[: len(anchor)] != anchor:
        raise invalid("this tokenizer cannot continue a text so: send continuation_ids")
    return ids[len(anchor) :]


def scores_of(answers: Answers) -> api.ScoreResponse:
    (generation,) = answers.generations
    request, scored = generation.request, generation.prompt_logprobs
    logprobs, top_ids, top_logprobs = zip(*scored, strict=True)
    return api.ScoreResponse(
        token_ids=request.prompt_ids[request.sampling.first_scored :],
        logprobs=logprobs,
        is_greedy=[each.logprob >= each.top_logprob for each in scored],
        top_token_ids=top_ids,
        top_logprobs=top_logprobs,
        usage=answers.usage(),
        weights_version=generation.weights_version,
    )
