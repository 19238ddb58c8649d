"""Loads a checkpoint's tokenizer files as AutoTokenizer does, except where that is wrong."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from headrace.server.text.encoder import steps_of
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


def load_tokenizer(folder: Path) -> Any:
    # Without any of these, transformers makes up an empty tokenizer.
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise StartupError(f"{folder} has no tokenizer.json")
    try:
        loaded = _load(folder, folder)
    except StartupError:
        _name_damaged_vocabulary(folder)
        # Tidying comes second, so that files which transformers accepts keep their meaning.
        with tempfile.TemporaryDirectory() as copy:
            for name, content in tidy_files(folder):
                Path(copy, name).write_bytes(content)
            loaded = _load(Path(copy), folder)
    if isinstance(loaded.chat_template, str):
        loaded.chat_template = loaded.chat_template.removeprefix("\ufeff")
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"{folder} needs {type(loaded).__name__}, which has no tokenizer.json")
    return loaded


def _load(folder: Path, blamed: Path) -> Any:
    try:
        return _from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        cause = " ".join(str(error).replace(str(folder), str(blamed)).split())
        raise StartupError(f"cannot load the tokenizer files in {blamed}: {cause}") from None


def _from_pretrained(folder: Path) -> Any:
    # Imported here because it takes seconds, which the worker should not wait for.
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    file = folder / "tokenizer.json"
    own = Tokenizer.from_file(str(file)) if file.exists() else None
    options: dict[str, Any] = {
        "local_files_only": True,
        "trust_remote_code": False,
        # transformers would put Tekken's pattern on any large vocabulary of a Mistral model.
        "fix_mistral_regex": own is not None and _is_tekken(own),
    }
    loaded = AutoTokenizer.from_pretrained(folder, **options)
    # A family's class takes only the vocabulary from the file, and brings its own rules.
    if own and _kind(own) != _kind(getattr(loaded, "backend_tokenizer", own)):
        return PreTrainedTokenizerFast.from_pretrained(folder, **options)
    return loaded


def _kind(tokenizer: Tokenizer) -> tuple[type, bool]:
    steps = steps_of(tokenizer.normalizer) + steps_of(tokenizer.pre_tokenizer)
    return type(tokenizer.model), any(step["type"] == "ByteLevel" for step in steps)


def _is_tekken(tokenizer: Tokenizer) -> bool:
    """Mistral's byte-level vocabulary has 1,000 control tokens, and then the bytes in order."""
    return all(tokenizer.token_to_id(chr(byte)) == 1000 + byte for byte in b"!0Aa~")


def _name_damaged_vocabulary(folder: Path) -> None:
    """transformers names no file, and blames a bad tokenizer.model on the lack of tiktoken."""
    for file in filter(Path.exists, (folder / name for name in _VOCABULARY_FILES)):
        read_json(file)
    file = folder / "tokenizer.model"
    if file.exists() and not (folder / "tokenizer.json").exists():
        from sentencepiece import SentencePieceProcessor

        try:
            SentencePieceProcessor().Load(str(file))
        except (OSError, RuntimeError):
            reason = f"{file} is not a SentencePiece model, and there is no tokenizer.json"
            raise StartupError(reason) from None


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
