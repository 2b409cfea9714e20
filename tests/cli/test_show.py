import pytest
from support.commands import run

import anchorkit as ak


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["retinanet"], ["201,600 anchors", "100 × 168", "45.3×22.6", "574.7×1149.4"]),
        (["retinanet", "--image-size", "576x736"], ["79,488 anchors", "72 × 92", "5 × 6"]),
        (["retinanet", "--image-size", "736X576"], ["79,488 anchors", "92 × 72"]),
        (["ssd300"], ["8,732 anchors"]),
        (["yolov5", "--image-size", "320"], ["6,300 anchors", "373×326"]),
    ],
)
def test_show(arguments, expected):
    shown = run("show", *arguments).out
    assert [text for text in expected if text not in shown] == []


@pytest.mark.parametrize("name", ak.presets())
def test_show_takes_every_preset(name):
    assert run("show", name).out.startswith(f"{name}: ")


@pytest.mark.parametrize("size", ["big", "0", "640x", "640x0", "1.5", "999999", "100000x100000"])
def test_a_bad_image_size(size):
    assert run("show", "--image-size", size).error


def test_a_mistyped_preset_gets_a_suggestion():
    assert "'retinanet'" in run("show", "retinanett").error
