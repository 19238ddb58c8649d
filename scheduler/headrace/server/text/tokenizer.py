"""The checkpoint's tokenizer, safe to use from threads."""

from pathlib import Path

from tokenizers import Tokenizer as Backend

from headrace.server.text.chat import chat_encoder
from headrace.server.text.detokenizer import TextDecoder
from headrace.server.text.encoder import TextEncoder
from headrace.server.text.markers import Markers
from headrace.server.text.media import MediaMarks
from headrace.server.text.tokenizer_files import load_tokenizer
from headrace.wire.errors import StartupError


class Tokenizer:
    def __init__(self, folder: Path, allow_special_tokens: bool = False) -> None:
        self.folder = folder
        loaded = load_tokenizer(folder)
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
        self.chat = chat_encoder(loaded, encoder, allow_special_tokens)
        self.encode = encoder.encode
        self.decode = decoder.decode
        self.new_detokenizer = decoder.new_detokenizer

    def check_same_vocabulary(self, folder: Path) -> None:
        theirs = load_tokenizer(folder).backend_tokenizer.get_vocab()
        if differing := self._backend.get_vocab().items() ^ theirs.items():
            token, id = min(differing, key=lambda entry: entry[::-1])
            raise StartupError(
                f"--speculate: {folder} has another vocabulary: only one of the two models "
                f"has {token!r} as token {id}"
            )
