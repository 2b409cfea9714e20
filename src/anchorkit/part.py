"""The base of anchorkit's own recipe parts: frozen dataclasses that check their fields."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec

from anchorkit.errors import AnchorkitError, suggest

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
Threshold = Annotated[float, msgspec.Meta(gt=0, le=1)]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]

Record = TypeVar("Record", bound=NamedTuple)


@dataclasses.dataclass(frozen=True)
class Part:
    """Checks each field against its annotation, and turns lists into tuples so that parts hash."""

    def __post_init__(self) -> None:
        check_fields(self)
        self._check()

    def _check(self) -> None:
        """Raise if the fields, each valid alone, contradict each other."""


def declared(record: type[Record], part: object) -> Record:
    """Return what a part declares, as a typed record with a default for whatever the part leaves out.

    A part declares a field by having an attribute of that name, so a user's part needs no base class. This is
    the only place where those optional attributes are looked up.
    """
    return record(*[getattr(part, name, default) for name, default in record._field_defaults.items()])


class PartHooks(NamedTuple):
    """The optional methods by which any part follows the rest of its recipe.

    Attributes:
        check_levels: raises if the part does not fit these strides.
        check_coder: raises if the part does not fit this coder.
        with_finer_level: returns the part for one more level, of half the finest stride.
        with_coarser_level: returns the part for one more level, of twice the coarsest stride.
        with_levels: returns the part for a slice of the levels.
    """

    check_levels: Callable[[tuple[int, ...]], None] | None = None
    check_coder: Callable[[Any], None] | None = None
    with_finer_level: Callable[[], Any] | None = None
    with_coarser_level: Callable[[], Any] | None = None
    with_levels: Callable[[slice], Any] | None = None


def with_finer_level(part: Any) -> Any:
    """Return the part for a recipe with one more level, of half the finest stride."""
    change = declared(PartHooks, part).with_finer_level
    return change() if change else part


def with_coarser_level(part: Any) -> Any:
    """Return the part for a recipe with one more level, of twice the coarsest stride."""
    change = declared(PartHooks, part).with_coarser_level
    return change() if change else part


def with_levels(part: Any, kept: slice) -> Any:
    """Return the part for a recipe that keeps only these of its levels."""
    change = declared(PartHooks, part).with_levels
    return change(kept) if change else part


def check_fields(owner: Any) -> None:
    """Replace each field of the dataclass `owner` by its checked, immutable form."""
    for name, hint in field_types(type(owner)).items():  # type: ignore[arg-type]
        value = _checked(getattr(owner, name), hint, f"{type(owner).__name__}: {name}")
        object.__setattr__(owner, name, value)


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    """Return the annotation of each field of a dataclass."""
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def holds_part(hint: Any) -> bool:
    """Tell whether a field with this annotation holds another part, rather than plain data."""
    return any(
        isinstance(option, type) and (issubclass(option, Part) or typing.Protocol in option.__bases__)
        for option in typing.get_args(hint) or (hint,)
    )


def _checked(value: Any, hint: Any, where: str) -> Any:
    if holds_part(hint):
        if isinstance(value, type) or not isinstance(value, hint):
            wanted = " or ".join(option.__name__ for option in typing.get_args(hint) or (hint,))
            raise AnchorkitError(f"{where} must be an instance of {wanted}, not {value!r}.")
        return value
    try:
        return msgspec.convert(_plain(value), hint)
    except msgspec.ValidationError as error:
        if typing.get_origin(hint) is typing.Literal:
            raise AnchorkitError(f"{where} cannot be {value!r}. {suggest(value, hint.__args__)}") from None
        raise AnchorkitError(f"{where} cannot be {value!r:.80}. {error}.") from None


@typing.runtime_checkable
class _Array(typing.Protocol):
    def tolist(self) -> Any: ...


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, _Array) else value
