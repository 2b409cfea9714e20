"""Inheritance, which detectron2's and mmdetection's configs share."""

import pytest

import anchorkit as ak

SYNTAX = {"yaml": "_BASE_: {}\n", "py": "_base_ = {}\n"}
pytestmark = pytest.mark.parametrize("suffix", SYNTAX)


@pytest.fixture
def child(write, suffix):
    def child(name, *bases, padding=0):
        line = SYNTAX[suffix].format([f"{base}.{suffix}" for base in bases])
        return write(f"{name}.{suffix}", line + "#" * padding)

    return child


def test_a_base_is_found_from_its_childs_folder(child, sample, suffix):
    root = sample("detectron2.yaml" if suffix == "yaml" else "mmdet.py")
    child("middle/one", f"../{root.stem}")
    assert ak.load_recipe(child("leaf", "middle/one")) == ak.load_recipe(root)


def test_a_cycle(child, refusal):
    child("b", "a")
    assert "cycle" in refusal(child("a", "b"))
    assert "cycle" in refusal(child("self", "self"))


def test_a_long_chain(child, refusal):
    for level in range(30):
        path = child(level + 1, level)
    assert "20 generations" in refusal(path)


def test_stacked_diamonds(child, refusal):
    child(0)
    for level in range(18):
        path = child(level + 1, level, level)
    assert "100 base files" in refusal(path)


def test_the_bases_share_one_size_limit(child, refusal):
    child("small", padding=100_000)
    child("large", padding=1_000_000)
    assert "characters in all bases" in refusal(child("leaf", "small", "large"))


@pytest.mark.parametrize(
    ("base", "reason"),
    [("absent", "not a file"), ("detectron2://a", "not a local"), ("mmdet::a", "not a local")],
)
def test_a_base_that_is_not_here(child, refusal, base, reason):
    assert reason in refusal(child("leaf", base))
