"""Renders the HTML reports. Each is one file that needs no network and runs no script."""

from typing import Any

import jinja2

from anchorkit import __version__
from anchorkit.text import counted, percent, printable


def render(template: str, **content: Any) -> str:
    """Fill a template. Everything in `content` is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("anchorkit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, percent=percent, counted=counted)
    return environment.get_template(template).render(version=__version__, **content)
