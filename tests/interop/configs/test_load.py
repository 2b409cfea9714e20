import random
import warnings

import pytest

import anchorkit as ak

SAMPLES = (
    "detectron2.yaml",
    "mmdet.py",
    "yolov5.yaml",
    "darknet.cfg",
    "ultralytics.yaml",
    "mmyolo.py",
    "autoanchor.log",
)
pytestmark = pytest.mark.filterwarnings("ignore:.*(names no model|either darknet)")
AS_SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank rows and trailing spaces": lambda text: "\n" + text.replace("\n", "  \n\n"),
    "a title": lambda text: "# 细胞: my model\n" + text,
    "no final newline": str.rstrip,
}


def test_a_preset_is_named_in_any_letter_case():
    assert ak.load_recipe(" YOLOv5") == ak.preset("yolov5")


def test_a_recipe_is_returned_as_it_is():
    recipe = ak.preset("ssd300")
    assert ak.load_recipe(recipe) is recipe


@pytest.mark.parametrize("source", ["retinnet", ".", "", "x" * 5000, "a\0b"], ids=range(5))
def test_what_is_neither_preset_nor_file_is_refused(source):
    with pytest.raises(ak.AnchorkitError, match=r"neither a preset nor a file.*retinanet"):
        ak.load_recipe(source)


@pytest.mark.parametrize("text", ["", "names: [cat]\nnc: 1\ntrain: images", "[1, 2]", '{"images": []}'])
def test_another_kind_of_file_is_refused(write, refusal, text):
    assert "describes no detector" in refusal(write("data.yaml", text))


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("change", AS_SAVED)
def test_a_config_reads_the_same_however_it_was_saved(sample, write, name, change):
    path = sample(name)
    for other in (f"细胞{path.suffix.upper()}", "pasted.txt"):
        assert ak.load_recipe(write(other, AS_SAVED[change](path.read_text()))) == ak.load_recipe(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("darknet.cfg", str.upper),
        ("yolov5.yaml", str.upper),
        ("ultralytics.yaml", str.upper),
        ("detectron2.yaml", str.lower),
    ],
)
def test_letter_case_does_not_matter(sample, write, name, change):
    path = sample(name)
    assert ak.load_recipe(write(f"other{path.suffix}", change(path.read_text()))) == ak.load_recipe(path)


def test_an_onnx_model_is_told_apart(write, refusal):
    assert "has no recipe" in refusal(write("model.onnx", "\0" * 2**21))


def test_a_file_past_the_size_limit_is_refused(write, refusal):
    assert "1 MiB" in refusal(write("big.cfg", "#" * 2**21))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_config_gives_a_recipe_or_one_line(sample, write, name):
    pieces = ["", "0", "-1", "1e99", "nan", "None", "[]", "()", "{}", "''", "True", "[[1]]", "\n", "é", "\0"]
    pieces += [*"[](){},=:#*-.'", "9" * 30]
    path, chance, outcomes = sample(name), random.Random(0), set()
    text = path.read_text()
    for _ in range(150):
        start = chance.randrange(len(text))
        write(name, text[:start] + chance.choice(pieces) + text[start + chance.randrange(5) :])
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.add(type(ak.load_recipe(path)))
        except ak.AnchorkitError as error:
            assert str(error).isprintable() and name in str(error)
            outcomes.add(type(error))
    assert outcomes == {ak.Recipe, ak.AnchorkitError}
