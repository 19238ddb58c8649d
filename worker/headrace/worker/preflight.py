"""A short process that judges a checkpoint by its small files, before its weights are downloaded.

It prints why the worker would refuse the checkpoint, or nothing.
"""

from pathlib import Path

from headrace.wire.child import become_child
from headrace.wire.draft_heads import MTP
from headrace.wire.errors import StartupError


def main() -> None:
    launch = become_child()
    # Importing torch takes seconds, in which a signal must already be ignored.
    from headrace.worker.loading.draft_head_config import mtp_spec
    from headrace.worker.start.choices import served_spec

    try:
        spec = served_spec(Path(launch.checkpoint), launch.settings)
        if launch.settings.speculate == MTP:
            mtp_spec(spec)
    except StartupError as error:
        print(error)


if __name__ == "__main__":
    main()
