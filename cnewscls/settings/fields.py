"""Declaring a setting once, with its help and its allowed values."""

import dataclasses
import difflib
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Any, Self

from cnewscls.errors import UsageError

MODEL_VARIABLE = "CNEWSCLS_MODEL"


def default_model() -> str:
    return os.environ.get(MODEL_VARIABLE) or "model"


def setting(
    default: Any,
    help: str,
    *,
    choices: Sequence[str] | None = None,
    low: float | None = None,
    high: float | None = None,
    flag: str | bool = True,
    metavar: str | None = None,
) -> Any:
    """A dataclass field. `flag` is False for a TOML-only key, or a name other than the field's own."""
    metadata = {"help": help, "choices": choices, "low": low, "high": high, "flag": flag, "metavar": metavar}
    return dataclasses.field(default=default, metadata=metadata)


def field_types(cls: type) -> dict[str, tuple[type, bool, bool]]:
    """For each field: its scalar type, whether it is a tuple of those, and whether it may be None."""
    found = {}
    for name, hint in typing.get_type_hints(cls).items():
        optional = isinstance(hint, types.UnionType)
        if optional:
            hint = typing.get_args(hint)[0]
        many = typing.get_origin(hint) is tuple
        found[name] = (typing.get_args(hint)[0] if many else hint, many, optional)
    return found


def flag_name(field: dataclasses.Field[Any]) -> str:
    flag = field.metadata["flag"]
    return flag if isinstance(flag, str) else "--" + field.name.replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checks every field's type and range, so flags, TOML files and Python callers get the same errors."""

    def __post_init__(self) -> None:
        kinds = field_types(type(self))
        for field in dataclasses.fields(self):
            kind, many, optional = kinds[field.name]
            value = getattr(self, field.name)
            if value is None and optional:
                continue
            if many:
                values = value if isinstance(value, list | tuple) else [] if value is None else [value]
                value = tuple(_checked(field, kind, item) for item in values)
            else:
                value = _checked(field, kind, value)
            object.__setattr__(self, field.name, value)

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build from those of `values` that are this class's fields."""
        return cls(**{name: values[name] for name in field_types(cls) if name in values})


def stored(value: Any) -> dict[str, Any]:
    """A dataclass as it is written and hashed: without the fields that are at their defaults.

    So a field may be added without changing any model's hash, or voiding finished work. A stage names in
    `ALWAYS_STORED` the keys that the manifest's specification promises, and that list must never change.
    """
    always = getattr(value, "ALWAYS_STORED", "").split()
    found = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {
        field.name: item
        for field, item in found.items()
        if field.name in always or field.default is dataclasses.MISSING or item != field.default
    }


def as_flags(values: Mapping[str, Any], *classes: type[Settings]) -> list[str]:
    """These settings as they would be typed. Those at their defaults, or with no flag, are left out."""
    words = []
    for field in (field for cls in classes for field in dataclasses.fields(cls) if field.metadata["flag"]):
        value, flag = values.get(field.name), flag_name(field)
        if value is None or value == field.default:
            continue
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        else:
            for item in value if isinstance(value, list | tuple) else [value]:
                words += [flag, str(item)]
    return words


def reject_unknown(values: Mapping[str, Any], *classes: type[Settings], without: Sequence[str] = ()) -> None:
    known = [name for cls in classes for name in field_types(cls) if name not in without]
    for name in values:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The settings are: {', '.join(known)}."
            raise UsageError(f"There is no setting {name!r}. {hint}")


def _checked(field: dataclasses.Field[Any], kind: type, value: Any) -> Any:
    name = flag_name(field) if field.metadata["flag"] else field.name
    choices, low, high = (field.metadata[key] for key in ("choices", "low", "high"))
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is float and type(value) is int:
        value = float(value)
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise UsageError(f"{name} takes a value of type {kind.__name__}, not {value!r}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"{name} must be a finite number, not {value}.")
    if choices and value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    if low is not None and not value >= low:
        raise UsageError(f"{name} must be at least {low}, not {value}.")
    if high is not None and not value <= high:
        raise UsageError(f"{name} must be at most {high}, not {value}.")
    return value
