"""The checkpoint's tokenizer, safe to use from threads."""

import functools
from pathlib import Path

from tokenizers import Tokenizer as Backend

from headrace.server.text.chat import chat_encoder
from headrace.server.text.detokenizer import TextDecoder
from headrace.server.text.encoder import TextEncoder
from headrace.server.text.markers import Markers
from headrace.server.text.media import MediaMarks
from headrace.server.text.parsers.dialect import Dialect
from headrace.server.text.templates import replace_template, template_text
from headrace.server.text.tokenizer_files import load_tokenizer
from headrace.wire.errors import StartupError


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        allow_special_tokens: bool = False,
        chat_template: str | None = None,
        tool_format: str | None = None,
    ) -> None:
        """`chat_template` names a file. It and `tool_format` override the checkpoint's."""
        self.folder = folder
        loaded = load_tokenizer(folder)
        if chat_template is not None:
            replace_template(loaded, Path(chat_template).expanduser())
        self._backend: Backend = loaded.backend_tokenizer
        # tokenizer.json may have these switched on; AutoTokenizer switches them off at each call.
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        special = {id: token.content for id, token in added.items() if token.special}
        encoder, decoder = TextEncoder(self._backend), TextDecoder(self._backend, special)

        self.eos_token_id: int | None = loaded.eos_token_id
        self.markers = Markers(special)
        self.media = MediaMarks(folder)
        dialect = Dialect(self._backend, template_text(loaded), tool_format)
        self.marker_ids = dialect.marker_ids
        self.chat = chat_encoder(loaded, encoder, dialect, allow_special_tokens)
        self.tool_format = dialect.format.name if self.chat and self.chat.shows_tools else ""
        if tool_format and not self.tool_format:
            raise StartupError(
                "--tool-format needs a chat template that shows tools: add --chat-template"
            )
        self.to_json = self._backend.to_str
        self.encode = encoder.encode
        self.decode = decoder.decode
        self.token_bytes = functools.cache(decoder.own_bytes)
        self.new_detokenizer = decoder.new_detokenizer

    def check_same_vocabulary(self, folder: Path) -> None:
        theirs = load_tokenizer(folder).backend_tokenizer.get_vocab()
        if differing := self._backend.get_vocab().items() ^ theirs.items():
            token, id = min(differing, key=lambda entry: entry[::-1])
            raise StartupError(
                f"--speculate: {folder} has another vocabulary: only one of the two models "
                f"has {token!r} as token {id}"
            )
