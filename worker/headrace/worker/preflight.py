"""A short process that judges a checkpoint by its small files, before its weights are downloaded.

It prints why the worker would refuse the checkpoint, or nothing.
"""

from pathlib import Path

from headrace.wire.child import become_child
from headrace.wire.errors import StartupError


def main() -> None:
    launch = become_child()
    # Importing torch takes seconds, in which a signal must already be ignored.
    from headrace.worker.start.choices import served_spec

    try:
        served_spec(Path(launch.checkpoint), launch.settings)
    except StartupError as error:
        print(error)


if __name__ == "__main__":
    main()
