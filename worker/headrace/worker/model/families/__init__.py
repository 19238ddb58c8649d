"""A file for each family, named after its `model_type`. No list of them is kept anywhere."""

import pkgutil
from importlib import import_module
from typing import Any, Protocol, cast

from headrace.worker.model.specs import ModelSpec, Names


class Family(Protocol):
    def model_spec(self, fields: dict[str, Any]) -> ModelSpec:
        """From config.json. Raises ValueError, naming what is not supported."""

    def tensor_names(self, spec: ModelSpec) -> list[Names]:
        """Each way in which checkpoints spell them. The first is the usual one."""


def find(model_type: str) -> Family:
    known = [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]
    if model_type not in known:
        choices = ", ".join(known)
        raise ValueError(f"model_type {model_type!r} is not supported; these are: {choices}")
    return cast(Family, import_module(f"{__name__}.{model_type}"))
