"""Headrace's version."""

from importlib import metadata


def installed_version() -> str:
    return next((each.version for each in metadata.distributions(name="headrace")), "not installed")
