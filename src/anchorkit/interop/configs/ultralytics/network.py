"""Holds an Ultralytics model YAML, which says what network a model is, and writes it back as text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import yaml

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.layers import YamlLayer, head_strides, read_layers
from anchorkit.interop.configs.section import Section
from anchorkit.part import Positive

NOTE_KEY = "anchorkit"
"""The key of a checkpoint's YAML that holds our notes on it, such as which level is new."""

_NOT_WRITTEN = ("scale", "yaml_file", NOTE_KEY)  # Ultralytics sets the first two from the file's name.


@dataclass(frozen=True)
class ModelYaml:
    """Describes one network.

    Attributes:
        values: the YAML's content, with the `scale` that Ultralytics would build.
        measured_strides: the strides of the head's inputs, if a checkpoint has recorded them.
    """

    values: dict[str, Any]
    measured_strides: tuple[int, ...] = ()

    @property
    def layers(self) -> list[YamlLayer]:
        """Return the rows of the backbone and the head."""
        return read_layers(Section(self.values))

    @property
    def strides(self) -> tuple[int, ...]:
        """Return the strides of the head's inputs, in the head's order."""
        return self.measured_strides or tuple(head_strides(Section(self.values), self.layers))

    @property
    def has_two_heads(self) -> bool:
        """Return whether it has a one-to-one head beside the usual one, as YOLOv10 and YOLO26 do."""
        return self.layers[-1].kind == "v10detect" or bool(Section(self.values).get("end2end", bool, False))

    @property
    def scale(self) -> str | None:
        """Return the chosen entry of `scales`, such as "n", or None if the file's name is left to choose."""
        scale = self.values.get("scale")
        return scale if isinstance(scale, str) and scale in Section(self.values)["scales"] else None

    @property
    def width_multiple(self) -> float:
        """Return the factor by which Ultralytics scales the widths in the rows."""
        config = Section(self.values)
        scales = config.get("scales", dict[str, tuple[Positive, Positive, Positive]], {})
        if not scales:
            return float(config.get("width_multiple", Positive, 1.0))
        return float(scales[self.scale or next(iter(scales))][1])

    def to_text(self) -> str:
        """Return the YAML. A chosen scale is the only one written, so it holds under any file name."""
        values = {key: value for key, value in self.values.items() if key not in _NOT_WRITTEN}
        if self.scale:
            values["scales"] = {self.scale: values["scales"][self.scale]}
        sections = {name: values.pop(name, None) or [] for name in ("backbone", "head")}
        try:
            lines = [_flow({key: value}).removeprefix("{").removesuffix("}") for key, value in values.items()]
            number = 0
            for name, rows in sections.items():
                lines.append(f"{name}:" if rows else f"{name}: []")
                for row in rows:
                    lines.append(f"  - {_flow(row)}  # {number}")
                    number += 1
        except yaml.YAMLError:
            raise AnchorkitError("the model's YAML holds an object that is not plain data.") from None
        return "\n".join(lines) + "\n"


def network_name(values: Mapping[str, Any]) -> str:
    """Return the name of the YAML that a model was built from, such as "yolo11n", or else "ultralytics"."""
    stem = PureWindowsPath(str(values.get("yaml_file", ""))).stem
    return stem if re.fullmatch(r"[\w.+-]{1,60}", stem) else "ultralytics"


def scale_in_name(stem: str) -> str:
    """Return the scale that Ultralytics reads from a YAML's name, as "s" from "yolo11s-p2", or else ""."""
    found = re.search(r"yolo(?:e-)?v?\d+([nsmlx])", stem)
    return found[1] if found else ""


def _flow(value: Any) -> str:
    return yaml.safe_dump(value, default_flow_style=True, width=float("inf"), sort_keys=False).strip()
