"""The checkpoint's tokenizer: loaded as AutoTokenizer loads it, then safe to use from threads."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Backend

from headrace.server.chat import ChatEncoder
from headrace.server.detokenizer import detokenizer_factory
from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json

_SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "added_tokens.json")
_OTHER_FILES = ("tokenizer.model", "merges.txt", "chat_template.jinja")


class Tokenizer:
    def __init__(self, folder: Path, allow_special_tokens: bool = False) -> None:
        self.folder = folder
        loaded = _load(folder)
        self._backend: Backend = loaded.backend_tokenizer
        # tokenizer.json may have these switched on; AutoTokenizer switches them off at each call.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_id: int | None = loaded.eos_token_id
        self.chat = ChatEncoder(loaded, allow_special_tokens) if loaded.chat_template else None
        self.new_detokenizer = detokenizer_factory(self._backend)

    def check_same_vocabulary(self, folder: Path) -> None:
        ours, theirs = self._backend.get_vocab(), _load(folder).backend_tokenizer.get_vocab()
        if differing := ours.items() ^ theirs.items():
            token, id = min(differing, key=lambda entry: entry[::-1])
            raise StartupError(
                f"--speculate: {folder} has another vocabulary: only one of the two models "
                f"has {token!r} as token {id}"
            )

    # Only the batch methods release the interpreter lock.

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        (text,) = self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)
        return str(text)


def _load(folder: Path) -> Any:
    # Without any of these, transformers makes up an empty tokenizer.
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise StartupError(f"{folder} has no tokenizer.json")
    try:
        loaded = _from_pretrained(folder, folder)
    except StartupError:
        for file in filter(Path.exists, (folder / name for name in _VOCABULARY_FILES)):
            read_json(file)  # names a damaged file, which transformers does not
        # Only now, so that what transformers does accept keeps the meaning that it has there.
        with tempfile.TemporaryDirectory() as copy:
            for name, content in tidy_files(folder):
                Path(copy, name).write_bytes(content)
            loaded = _from_pretrained(Path(copy), folder)
    if isinstance(loaded.chat_template, str):
        loaded.chat_template = loaded.chat_template.removeprefix("\ufeff")
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"{folder} needs {type(loaded).__name__}, which has no tokenizer.json")
    return loaded


def _from_pretrained(folder: Path, blamed: Path) -> Any:
    # Imported here because it takes seconds, which the worker should not wait for.
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        cause = " ".join(str(error).replace(str(folder), str(blamed)).split())
        raise StartupError(f"cannot load the tokenizer files in {blamed}: {cause}") from None


def tidy_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """The tokenizer's files, without the byte-order marks and nulls that readers stumble on."""
    for file in sorted(folder.iterdir()):
        if file.name in (*_SETTINGS_FILES, *_VOCABULARY_FILES, *_OTHER_FILES):
            yield file.name, _tidy(file)


def _tidy(file: Path) -> bytes:
    if file.name in _SETTINGS_FILES:
        # A null token is one that this tokenizer lacks, though its class has a default.
        return json.dumps(read_json(file, lambda key: key.endswith("_token"))).encode()
    try:
        content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    # Parsing a vocabulary holds the interpreter lock and so pauses streams. Only UTF-16 needs it.
    if file.name in _VOCABULARY_FILES and json.detect_encoding(content) != "utf-8":
        return json.dumps(read_json(file, lambda _: True)).encode()
    return content
