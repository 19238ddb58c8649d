"""Tells a draft head's folder from a draft model's, before any weights are downloaded."""

import re
from pathlib import Path

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json

MTP = "mtp"  # as --speculate: the served checkpoint's own head

_DFLASH = "DFlashDraftModel"
_ANY_HEAD = re.compile("dflash|dspark|eagle|medusa|speculator|assistant|xpress", re.IGNORECASE)
# Some heads state only their model's architecture.
_KEYS_OF_HEADS = {
    "speculators_config": "a head in the format of the speculators library",
    "draft_vocab_size": "an EAGLE-3 head",
    "eagle_config": "an EAGLE head",
    "medusa_num_heads": "a Medusa head",
}


def is_dflash(folder: Path) -> bool:
    """False for a whole model. Every other kind of head is refused."""
    fields = read_json(folder / "config.json")
    names = fields.get("architectures")
    names = [str(each) for each in names] if isinstance(names, list) else []
    others = [f"a {name:.80} head" for name in names if name != _DFLASH and _ANY_HEAD.search(name)]
    is_ours = _DFLASH in names or "dflash_config" in fields
    if not is_ours or "speculators_config" in fields:
        others += [what for key, what in _KEYS_OF_HEADS.items() if key in fields]
    if others:
        raise StartupError(
            f"{folder} is {others[0]}, which is not supported; "
            f"these heads are: {_DFLASH}, and the checkpoint's own with --speculate {MTP}"
        )
    return is_ours
