"""Notices `HEADRACE_*` variables that nothing reads, since a misspelled one changes nothing."""

import difflib
import logging
import os
import re
from collections.abc import Collection

log = logging.getLogger(__name__)

_PREFIX = "HEADRACE_"
TARGET_VARIABLE = "HEADRACE_TARGET"
TOKEN_VARIABLE = "HEADRACE_TOKEN"

# Kubernetes sets these in every pod, for each Service whose name begins with headrace.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_HOST=|SERVICE_PORT\w*=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)\w*=)"
)


def warn_of_unknown_variables(settings: Collection[str]) -> None:
    """Values stay out of the log, because one may be a secret."""
    known = [each.removeprefix(_PREFIX) for each in (*settings, TARGET_VARIABLE, TOKEN_VARIABLE)]
    for variable, value in sorted(os.environ.items()):
        name = variable.removeprefix(_PREFIX)
        if name == variable or name in known or _SERVICE_LINK.match(f"{variable}={value}"):
            continue
        meant = "GRPC_PORT" if name == "PORT" else name.upper()  # the one flag with another name
        guesses = difflib.get_close_matches(meant, known, n=1)
        hint = f"; did you mean {_PREFIX}{guesses[0]}?" if guesses else ""
        log.warning("%s is not a setting, and is ignored%s", variable, hint)
