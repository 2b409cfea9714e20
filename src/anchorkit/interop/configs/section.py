"""Gives typed access to a parsed config, with errors that name the key."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from anchorkit.errors import AnchorkitError, suggest

_REQUIRED = object()


@dataclass(frozen=True)
class Section:
    """Wraps one mapping of a config. A key whose value is None counts as absent.

    Attributes:
        prefix: what stands before a key in messages, such as "MODEL.RPN.".
        notes: the warnings so far, shared by all sections of one config.
    """

    values: Mapping[str, Any]
    prefix: str = ""
    notes: list[str] = field(default_factory=list)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __getitem__(self, key: str) -> "Section":
        """Return the section under `key`, which is empty if there is none."""
        return Section(self.get(key, dict, {}), f"{self.prefix}{key}.", self.notes)

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Return the value, checked against the annotation `kind`. A number may be written as text."""
        if key not in self:
            if default is _REQUIRED:
                raise AnchorkitError(f"{self.prefix}{key} is missing. Add it.")
            return default
        try:
            return msgspec.convert(self.values[key], kind, strict=False)
        except msgspec.ValidationError as error:
            raise self.refusal(key, f"{error}.") from None

    def choice(self, key: str, options: Collection[str], default: Any = _REQUIRED) -> str:
        """Return the one of `options` that the value spells, in any letter case."""
        value = self.get(key, str, default)
        for option in options:
            if option.lower() == value.lower():
                return option
        raise self.refusal(key, f"anchorkit does not support that. It reads: {', '.join(options)}.")

    def require(self, key: str, value: Any) -> None:
        """Refuse any other value of a setting that changes the anchors or their assignment."""
        if self._differs(key, value):
            raise self.refusal(key, f"anchorkit cannot express that. Set it to {value!r}.")

    def expect(self, key: str, value: Any) -> None:
        """Warn of any other value of a setting that changes only a loss or the inference."""
        if self._differs(key, value):
            self.note(key, f"The recipe acts as if it were {value!r}.")

    def allow_only(self, known: Iterable[str]) -> None:
        """Refuse a key that is misspelt, or whose effect is unknown."""
        known = set(known)
        for key in self.values:
            if key not in known:
                raise AnchorkitError(f"unknown key {f'{self.prefix}{key}'!r:.100}. {suggest(key, known)}")

    def refusal(self, key: str, reason: str) -> AnchorkitError:
        """Return an error that quotes the key's value and then gives the reason."""
        return AnchorkitError(self._about(key, reason))

    def note(self, key: str, consequence: str) -> None:
        """Record a warning that quotes the key's value and then says what follows from it."""
        self.notes.append(self._about(key, consequence))

    def _about(self, key: str, sentence: str) -> str:
        value = reprlib.repr(self.values[key])[:100] if key in self else "not set"
        return f"{self.prefix}{key} is {value}. {sentence}"

    def _differs(self, key: str, value: Any) -> bool:
        found = self.values.get(key)
        return found is not None and (list(found) if isinstance(found, tuple) else found) != value
