"""Derives command-line options from `Settings`, so that each setting is described only there."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_type_hints

import docstring_parser
from cyclopts import Parameter

from anchorkit.settings import Settings


class GivenOptions:
    """A group of options, each of which is None unless the user gave it."""

    def given(self) -> dict[str, Any]:
        """Return the options that the user gave."""
        return {name: value for name, value in vars(self).items() if value is not None}


Options = TypeVar("Options", bound=GivenOptions)


def with_settings(*names: str, **shown_defaults: object) -> Callable[[type[Options]], type[Options]]:
    """Make a class a frozen dataclass that also has an option for each of these training settings.

    Args:
        shown_defaults: the default that --help shows, where a command's differs from that of `Settings`.
    """
    types = get_type_hints(Settings)
    documented = docstring_parser.parse(Settings.__doc__ or "").params
    helps = {field.arg_name: " ".join((field.description or "").split()) for field in documented}
    defaults = dataclasses.asdict(Settings()) | shown_defaults

    def decorate(options: type[Options]) -> type[Options]:
        for name in names:
            default = defaults[name]
            parameter = Parameter(help=helps.get(name), show_default=_shown(default))
            annotation: Any = Annotated[types[name] | None, parameter]
            if default is True:
                annotation = Annotated[annotation, Parameter(negative_bool="no-", negative=None)]
            options.__annotations__[name] = annotation
            setattr(options, name, None)
        return dataclasses.dataclass(frozen=True, kw_only=True)(options)

    return decorate


def _shown(default: object) -> str | bool:
    if default is None or default is False:
        return False
    return "on" if default is True else str(default)
