import pytest
import torch
from PIL import Image

from anchorkit.inference import drawing


def test_a_name_that_no_font_can_write_is_never_drawn_as_empty_boxes(monkeypatch):
    monkeypatch.setattr(drawing, "_installed_fonts", list)
    image, found = (
        Image.new("RGB", (640, 64)),
        {"boxes": torch.tensor([[9, 20, 99, 60]]), "labels": torch.tensor([0])},
    )
    with pytest.warns(UserWarning, match="No installed font can write '细胞'"):
        assert drawing.draw(image, found, ["细胞"]) == drawing.draw(image, found, ["class 0"])


def test_boxes_in_a_datasets_stated_pixels_are_drawn_on_the_resized_file():
    image = Image.new("RGB", (640, 64))
    box = torch.tensor([[9.0, 20, 99, 60]])
    labels = torch.tensor([0])
    doubled = drawing.draw(image, {"boxes": 2 * box, "labels": labels}, ["a"], stated_size=(128, 1280))
    assert doubled == drawing.draw(image, {"boxes": box, "labels": labels}, ["a"]) != image
