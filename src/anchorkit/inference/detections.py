"""What `predict` returns: plain dicts in a list, which a notebook draws."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from anchorkit.inference import drawing
from anchorkit.inference.sources import Origin

_SHOWN = 8


class Found(dict[str, Any]):
    """One image's detections, best first.

    It has "boxes" (k, 4) float32 xyxy in the image's own pixels, "scores" (k,), "labels" (k,), the k class
    "names", and the image's "path" or None. A video's also has its "frame", from 0.
    """

    _origin: Origin
    _class_names: Sequence[str]

    def draw(self, above: float = drawing.DRAW_ABOVE) -> Image.Image:
        """Return the image with the detections that score `above` or more."""
        return drawing.draw(self._origin.open(), self, self._class_names, above)

    def table(self) -> list[dict[str, Any]]:
        """Return a row for each detection, as `pandas.DataFrame` takes them."""
        where = {key: self[key] for key in ("path", "frame") if key in self}
        return [
            where | {"name": name, "score": score} | dict(zip(("x1", "y1", "x2", "y2"), box, strict=True))
            for name, score, box in zip(
                self["names"], self["scores"].tolist(), self["boxes"].tolist(), strict=True
            )
        ]

    def _repr_jpeg_(self) -> bytes:
        return drawing.as_jpeg(self.draw())


class FoundInEach(list[Found]):
    def table(self) -> list[dict[str, Any]]:
        """Return a row for each detection, with its "image": its place in this list."""
        return [{"image": place, **row} for place, found in enumerate(self) for row in found.table()]

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        pictures = [found.draw() for found in self[:_SHOWN]]
        content = drawing.as_jpeg(drawing.contact_sheet(pictures) if len(self) > 1 else pictures[0])
        rest = f"<p>The first {_SHOWN} of {len(self):,} images.</p>" if len(self) > _SHOWN else ""
        return (
            f'<img alt="Detections" src="data:image/jpeg;base64,{base64.b64encode(content).decode()}">{rest}'
        )


def found_in(origin: Origin, detections: Mapping[str, Tensor], class_names: Sequence[str]) -> Found:
    found = Found(detections, names=[class_names[label] for label in detections["labels"].tolist()])
    found["path"] = None if isinstance(origin.source, Image.Image) else origin.source
    if origin.frame is not None:
        found["frame"] = origin.frame
    found._origin, found._class_names = origin, class_names
    return found
