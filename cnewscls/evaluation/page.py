"""Filling a report's template. Each value is escaped, so a label or a file's name stays text."""

import math
from typing import Any

import jinja2

from cnewscls.evaluation.tables import percent


def render(template: str, **values: Any) -> str:
    loaders = [jinja2.PackageLoader("cnewscls", folder) for folder in ("evaluation", "batch")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"percent": percent, "thousands": "{:,}".format, "sqrt": math.sqrt}
    return environment.get_template(template).render(values)
