import pytest

from anchorkit.text import counted, percent, printable


@pytest.mark.parametrize(
    ("part", "whole", "text"),
    [(0, 0, "0%"), (1, 10**6, "<0.1%"), (1, 3, "33.3%"), (10**6 - 1, 10**6, ">99.9%"), (7, 7, "100%")],
)
def test_a_share_never_rounds_to_none_or_all(part, whole, text):
    assert percent(part, whole) == text


def test_plurals():
    assert [counted(1, "box"), counted(2000, "box"), counted(0, "image")] == [
        "1 box",
        "2,000 boxes",
        "0 images",
    ]


def test_only_what_a_terminal_would_act_on_is_spelt_out():
    assert printable("细胞\u3000é\x1b\r\x9b\u202e\udc80") == "细胞\u3000é" + r"\x1b\r\x9b\u202e\udc80"
