"""The one error that users read without a traceback."""


class StartupError(Exception):
    """A mistake in the settings, the checkpoint or the machine, explained in one line."""


class NoRoom(StartupError):
    """The host or the device lacks memory for now."""


class Spoiled(StartupError):
    """A fault in new weights that was found after some of the old ones had been overwritten."""
