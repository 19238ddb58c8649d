"""Finds and publishes the full blocks of a request, keyed by their whole prefix and its salt."""

from hashlib import blake2s

from headrace.scheduler.kv.pool import BlockPool
from headrace.scheduler.request import Request


class PrefixCache:
    def __init__(self, pool: BlockPool, block_size: int, *, enabled: bool) -> None:
        self._pool = pool
        self._block_size = block_size
        self._enabled = enabled

    def serves(self, request: Request) -> bool:
        """Prompt logprobs need every position's logits, which cached KV does not give."""
        return self._enabled and not (request.sampling.prompt_logprobs or request.isolated)

    def find(self, request: Request) -> list[int]:
        return self._pool.find(self.sought_keys(request))

    def sought_keys(self, request: Request) -> list[bytes]:
        """Beyond its blocks, and short of its last token, whose logits give the next one."""
        count = (len(request.tokens) - 1) // self._block_size
        return self._keys(request, len(request.blocks), count) if self.serves(request) else []

    def publish(self, request: Request) -> None:
        """Offers the blocks whose tokens are confirmed and whose KV is planned.

        Planned is enough: plans run in order, and run even if their request has ended.
        """
        start = request.published_blocks
        stop = min(request.computed, len(request.tokens)) // self._block_size
        if self._enabled and stop > start and not request.isolated:
            self._pool.publish(self._keys(request, start, stop), request.blocks[start:stop])
            request.published_blocks = stop

    def _keys(self, request: Request, start: int, stop: int) -> list[bytes]:
        """A chain of hashes. It is cryptographic, so that no caller can forge another's key."""
        keys, size = request.block_keys, self._block_size
        if len(keys) < stop:
            key = keys[-1] if keys else _root_key(request.cache_salt)
            data = request.tokens[len(keys) * size : stop * size].tobytes()
            block_bytes = size * request.tokens.itemsize
            for offset in range(0, len(data), block_bytes):
                key = blake2s(key + data[offset : offset + block_bytes]).digest()
                keys.append(key)
        return keys[start:stop]


def _root_key(salt: str) -> bytes:
    # Personalized, so that no salt hashes to the key of a block.
    return blake2s(salt.encode(), person=b"salt").digest()
