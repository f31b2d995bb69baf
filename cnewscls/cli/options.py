"""Flags, made from the settings' dataclasses."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Any

import click
from click.core import ParameterSource

from cnewscls.settings.fields import MODEL_VARIABLE, Settings, field_types, flag_name

logger = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

model_option: Decorator = click.option(
    "--model",
    default="model",
    envvar=MODEL_VARIABLE,
    show_envvar=True,
    metavar="DIR",
    help="The model folder.",
)
json_option: Decorator = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def options_from(*classes: type[Settings], without: Collection[str] = ()) -> Decorator:
    """Add a flag for each field. Get the dataclass back with `cls.pick(values)`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for cls in reversed(classes):
            kinds = field_types(cls)
            for field in reversed(dataclasses.fields(cls)):
                if field.metadata["flag"] and field.name not in without:
                    command = _option(field, *kinds[field.name][:2])(command)
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The values that the user passed, without the defaults."""
    source = click.get_current_context().get_parameter_source
    return {name: value for name, value in values.items() if source(name) is not ParameterSource.DEFAULT}


def _option(field: dataclasses.Field[Any], kind: type, many: bool) -> Decorator:
    name, about = flag_name(field), field.metadata
    if kind is bool:
        names = name if field.default is False else f"{name}/--no-{name[2:]}"
        return click.option(names, field.name, is_flag=True, default=field.default, help=about["help"])
    return click.option(
        name,
        field.name,
        type=click.Choice(about["choices"]) if about["choices"] else kind,
        multiple=True,
        default=field.default if many else () if field.default is None else [field.default],
        callback=None if many else _last,
        metavar=about["metavar"],
        help=about["help"],
    )


def _last(context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    """Scripts may rely on the last value winning, so a repeat is no error."""
    if len(set(values)) > 1:
        logger.warning(
            "%s takes one value, and was given %d. Using %r.", option.opts[0], len(values), values[-1]
        )
    return values[-1] if values else None
