"""Makes a flag and a `HEADRACE_*` variable of each field of a settings Struct."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import inspect

from headrace.cli.parser import UsageError

Settings = TypeVar("Settings", bound=msgspec.Struct)

# Kubernetes sets HEADRACE_PORT itself, in every pod beside a Service named headrace.
_RENAMED_VARIABLES = {"port": "HEADRACE_GRPC_PORT"}
_HIDDEN_FLAGS = {"--share-gpu"}  # only tests need these
_BOOLEAN_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


@dataclass(frozen=True)
class Setting:
    """One field. A required one is a positional argument."""

    field: msgspec.structs.FieldInfo
    kind: inspect.Type  # without None
    description: str

    @property
    def flag(self) -> str:
        name = self.field.name
        return name.upper() if self.field.required else "--" + name.replace("_", "-")

    @property
    def variable(self) -> str:
        return _RENAMED_VARIABLES.get(self.field.name, f"HEADRACE_{self.field.name.upper()}")

    @property
    def repeats(self) -> bool:
        """Its flag may be given many times, and its variable is a list with commas."""
        return isinstance(self.kind, inspect.VarTupleType)

    def parse(self, text: str, source: str) -> Any:
        if self.repeats:
            return tuple(filter(None, map(str.strip, text.split(","))))
        value = text
        if isinstance(self.kind, inspect.BoolType):
            value = _BOOLEAN_WORDS.get(text.lower(), text)
        try:
            parsed = msgspec.convert(value, self.field.type, strict=False)
        except msgspec.ValidationError:
            parsed = None
        if parsed is None:
            raise UsageError(f"{source} must be {self.allowed}, not {text!r}")
        return parsed

    @property
    def allowed(self) -> str:
        match kind := self.kind:
            case inspect.BoolType():
                return "true or false"
            case inspect.LiteralType():
                return "one of " + ", ".join(map(str, kind.values))
            case inspect.IntType() | inspect.FloatType():
                limits = {
                    "above": kind.gt,
                    "at least": kind.ge,
                    "below": kind.lt,
                    "at most": kind.le,
                }
                bounds = [f"{words} {at}" for words, at in limits.items() if at is not None]
                noun = "an integer" if isinstance(kind, inspect.IntType) else "a number"
                return ", ".join([noun, *bounds])
            case inspect.StrType(pattern=str(pattern)):
                return f"text that matches {pattern}"
        return "text that is not empty"


def list_settings(struct: type[msgspec.Struct]) -> Iterator[Setting]:
    for field in msgspec.structs.fields(struct):
        kind = inspect.type_info(field.type)
        if isinstance(kind, inspect.UnionType):
            (kind,) = (one for one in kind.types if not isinstance(one, inspect.NoneType))
        yield Setting(field, kind, get_args(field.type)[-1])


def add_settings(parser: argparse.ArgumentParser, title: str, struct: type[msgspec.Struct]) -> None:
    group = parser.add_argument_group(title)
    for setting in list_settings(struct):
        field, kind = setting.field, setting.kind
        default = "" if field.required or field.default is None else f" (default: {field.default})"
        default = "; may be repeated" if setting.repeats else default
        text = f"{setting.description}{default} [{setting.variable}]".replace("%", "%%")
        if setting.flag in _HIDDEN_FLAGS:
            text = argparse.SUPPRESS
        if field.required:
            group.add_argument(field.name, nargs="?", metavar=setting.flag, help=text)
        elif isinstance(kind, inspect.BoolType):
            group.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            action = "append" if setting.repeats else "store"
            group.add_argument(setting.flag, action=action, metavar=_metavar(kind), help=text)


def read_settings(args: argparse.Namespace, struct: type[Settings]) -> Settings:
    """A flag wins over its variable. An empty variable counts as unset."""
    values = {}
    for setting in list_settings(struct):
        name = setting.field.name
        if (given := getattr(args, name)) is not None:
            values[name] = (
                tuple(given) if setting.repeats else setting.parse(str(given), setting.flag)
            )
        elif text := os.environ.get(setting.variable, "").strip():
            values[name] = setting.parse(text, setting.variable)
        elif setting.field.required:
            raise UsageError(f"give {setting.flag} or {setting.variable}: {setting.description}")
    return struct(**values)


def _metavar(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return "|".join(map(str, kind.values))
    return {inspect.IntType: "N", inspect.FloatType: "X"}.get(type(kind), "TEXT")
