"""A text that is far too long is refused cheaply, and one that fits never is."""

import pytest
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from headrace.server.text.encoder import TextEncoder, TooManyTokens
from tests.checkpoints import byte_tokenizer, piece_backend, real_checkpoint

LONG = 100_000


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, backend):
        self.chars = 0
        self._backend = backend

    def __getattr__(self, name):
        def encode(texts, **options):
            self.chars += sum(map(len, texts))
            return getattr(self._backend, name)(texts, **options)

        return encode if name.startswith("encode") else getattr(self._backend, name)


def smol():
    return Backend.from_file(str(real_checkpoint() / "tokenizer.json"))


def pieces(*added, **stages):
    backend = piece_backend()
    backend.add_tokens(list(added))
    for name, stage in stages.items():
        setattr(backend, name, stage)
    return backend


def phi3():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    end = AddedToken("<|end|>", rstrip=True, normalized=False)
    return pieces(end, normalizer=normalizers.Sequence(steps), pre_tokenizer=None)


def qwen():
    backend = byte_tokenizer().backend_tokenizer
    backend.normalizer = normalizers.NFC()
    return backend


@pytest.mark.parametrize("make", [smol, phi3, qwen])
@pytest.mark.parametrize("unit", ["1 ", " ", "a", "🙂", "the mill stood by the river.<|end|>\n"])
def test_a_huge_text_is_refused_after_a_small_part_of_it(make, unit):
    counting, text = Counting(make()), unit * ((4 << 20) // len(unit.encode()))
    with pytest.raises(TooManyTokens):
        TextEncoder(counting).encode(text, most=512)
    assert counting.chars < len(text) / 20


def test_an_ordinary_text_that_fits_is_encoded_once():
    counting, text = Counting(smol()), "The mill stood by the river. " * 2000
    assert len(TextEncoder(counting).encode(text, most=16384)) < 16384
    assert counting.chars == len(text)


def stripping(**options):
    return AddedToken("<x>", **{"normalized": False, **options})


COMMENT = Regex("<[^>]*>")
FITTING = {
    "long tokens": (smol, " " * LONG),
    "one giant token": (lambda: pieces("b" * LONG), "a" + "b" * 3 * LONG),
    "swallowed behind": (phi3, "a<|end|>" + " \n" * LONG + "a"),
    "swallowed before": (lambda: pieces(stripping(lstrip=True)), "a" + "\n" * LONG + "<x>"),
    "swallowed once normalized": (
        lambda: pieces(stripping(rstrip=True, normalized=True), normalizer=normalizers.Lowercase()),
        "<X>" + "\n" * LONG,
    ),
    "stripped": (lambda: pieces(normalizer=normalizers.Strip()), "a" + " " * LONG),
    "replaced": (lambda: pieces(normalizer=normalizers.Replace(COMMENT, "")), f"a<{'b' * LONG}>"),
    "removed": (
        lambda: pieces(pre_tokenizer=pre_tokenizers.Split(COMMENT, "removed")),
        f"a<{'b' * LONG}>",
    ),
    "unknown": (
        lambda: Backend(models.BPE({"?": 0}, [], unk_token="?", fuse_unk=True)),
        "b" * LONG,
    ),
}


@pytest.mark.parametrize("name", FITTING)
def test_a_long_text_that_just_fits_is_not_refused(name):
    make, text = FITTING[name]
    backend = make()
    ids = backend.encode(text).ids
    assert len(text) > 8 * len(ids)
    assert TextEncoder(backend).encode(text, most=len(ids)) == ids
