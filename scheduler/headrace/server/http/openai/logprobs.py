"""Log-probabilities in OpenAI's two shapes.

Each position is encoded by itself: encoding a long answer at once would hold the interpreter lock.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw

from headrace.server.http.jobs import Spelling, encode
from headrace.v1 import inference_pb2 as api

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Logprobs:
    def __init__(self, tokenizer: Spelling, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids

    def of_chat(self, response: api.GenerateResponse) -> dict[str, Any]:
        content = []
        for token, position in zip(response.token_ids, response.logprobs, strict=True):
            entry = self._entry(token, position.logprob)
            entry["top_logprobs"] = [self._entry(*each) for each in _top(position)]
            content.append(Raw(encode(entry)))
        return {"content": content, "refusal": None}

    def of_completion(
        self, ids: Sequence[int], positions: Sequence[api.TokenLogprobs | None], offset: int
    ) -> dict[str, list[Any]]:
        """`offset` is the place of the first token's text. A prompt's first has no position."""
        names, offsets = [], []
        values: list[float | None] = []
        tops: list[Raw | None] = []
        for token, position in zip(ids, positions, strict=True):
            names.append(name := self._name(token))
            offsets.append(max(offset, 0))
            offset += self.chars((token,))
            if position is None:
                values.append(None)
                tops.append(None)
                continue
            values.append(value := max(position.logprob, _LOWEST))
            top = {self._name(id): max(logprob, _LOWEST) for id, logprob in _top(position)}
            tops.append(Raw(encode(top | {name: value})))
        return {
            "tokens": names,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def chars(self, ids: Sequence[int]) -> int:
        """How many characters begin in these tokens."""
        data = b"".join(map(self._tokenizer.token_bytes, ids))
        return len(data.translate(None, _CONTINUATION_BYTES))

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = [*self._tokenizer.token_bytes(token)]
        return {"token": self._name(token), "logprob": max(logprob, _LOWEST), "bytes": data}

    def _name(self, token: int) -> str:
        if self._tokens_as_ids:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _top(position: api.TokenLogprobs) -> Iterator[tuple[int, float]]:
    return zip(position.top_token_ids, position.top_logprobs, strict=True)
