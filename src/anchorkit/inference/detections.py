"""What `predict` returns: a list of plain dicts, which can also draw themselves."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, Self

from PIL import Image
from torch import Tensor

from anchorkit.geometry import rotated
from anchorkit.inference import drawing
from anchorkit.inference.sources import Origin

CORNER_COLUMNS = "x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"
_SHOWN_IN_NOTEBOOK = 8


class ImageDetections(dict[str, Any]):
    """One image's detections, best first.

    Its keys are "boxes" (k, 4) float32 xyxy in the image's own pixels, "scores" (k,), "labels" (k,), the k
    class "names", and the image's "path" or None. A video frame also has its "frame" number, from 0. An
    oriented model's boxes are (k, 5): cx, cy, w, h and radians clockwise.
    """

    _origin: Origin
    _class_names: Sequence[str]

    @classmethod
    def of(cls, origin: Origin, detections: Mapping[str, Tensor], class_names: Sequence[str]) -> Self:
        """Return the detections with their class names and the place where the image came from."""
        found = cls(detections, names=[class_names[label] for label in detections["labels"].tolist()])
        found["path"] = None if isinstance(origin.source, Image.Image) else origin.source
        if origin.frame is not None:
            found["frame"] = origin.frame
        found._origin = origin
        found._class_names = class_names
        return found

    def draw(self, above: float = drawing.DRAW_ABOVE) -> Image.Image:
        """Return a copy of the image that shows the detections whose confidence is at least `above`."""
        image = self._origin.open()
        return drawing.draw(image, self, self._class_names, above, self._origin.stated_size)

    def table(self) -> list[dict[str, Any]]:
        """Return a row for each detection, in the form that `pandas.DataFrame` takes.

        An upright box is its corners x1, y1 and x2, y2. An oriented one has all four, up to x4, y4.
        """
        where = {key: self[key] for key in ("path", "frame") if key in self}
        boxes = self["boxes"]
        corners = rotated.corners(boxes).flatten(1) if boxes.shape[1] == 5 else boxes
        rows = zip(self["names"], self["scores"].tolist(), corners.tolist(), strict=True)
        return [
            where | {"name": name, "score": score} | dict(zip(CORNER_COLUMNS, values, strict=False))
            for name, score, values in rows
        ]

    def _repr_jpeg_(self) -> bytes:
        return drawing.as_jpeg(self.draw())


class DetectionsByImage(list[ImageDetections]):
    """The detections of each image, in the order in which the images were given."""

    def table(self) -> list[dict[str, Any]]:
        """Return a row for each detection, whose "image" is the image's index in this list."""
        return [{"image": index, **row} for index, found in enumerate(self) for row in found.table()]

    def _repr_html_(self) -> str | None:
        if not self:
            return None
        drawn = [found.draw() for found in self[:_SHOWN_IN_NOTEBOOK]]
        content = drawing.as_jpeg(drawing.contact_sheet(drawn) if len(self) > 1 else drawn[0])
        html = f'<img alt="Detections" src="data:image/jpeg;base64,{base64.b64encode(content).decode()}">'
        if len(self) > len(drawn):
            html += f"<p>These are the first {len(drawn)} of {len(self):,} images.</p>"
        return html
