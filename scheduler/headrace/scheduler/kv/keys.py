"""The keys of automatic prefix caching: each stands for a whole prefix, a salt and an adapter."""

from hashlib import blake2s

from headrace.scheduler.request import Request


def block_keys(request: Request, block_size: int, start: int, stop: int) -> list[bytes]:
    """A chain of hashes. It is cryptographic, so that no caller can forge another's key."""
    keys = request.block_keys
    if len(keys) < stop:
        key = keys[-1] if keys else _root_key(request)
        data = request.tokens[len(keys) * block_size : stop * block_size].tobytes()
        block_bytes = block_size * request.tokens.itemsize
        for offset in range(0, len(data), block_bytes):
            key = blake2s(key + data[offset : offset + block_bytes]).digest()
            keys.append(key)
    return keys[start:stop]


def _root_key(request: Request) -> bytes:
    # Personalized, so that no salt hashes to the key of a block.
    version = request.adapter.version.to_bytes(8) if request.adapter else b""
    return blake2s(request.cache_salt.encode(), person=b"salt", salt=version).digest()
