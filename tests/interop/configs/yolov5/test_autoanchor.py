import pytest

import anchorkit as ak

pytestmark = pytest.mark.filterwarnings("ignore:.*names no model")

LINE = "9,12, 18,28, 34,22, 32,60, 64,44, 60,120, 110,90, 160,200, 370,320"
SHAPES = [[(9, 12), (18, 28), (34, 22)], [(32, 60), (64, 44), (60, 120)], [(110, 90), (160, 200), (370, 320)]]


@pytest.mark.parametrize(
    "text",
    [
        LINE.replace(", ", ",  "),
        LINE.replace(", ", ","),
        LINE.replace(", ", "\r\n"),
        f"# Mine\nAnchors: {LINE},\n",
        f"anchors = {LINE}",
        f"past_thr=0.472-mean: {LINE}",
    ],
)
def test_the_line_as_people_paste_it(write, text):
    assert ak.load_recipe(write("anchors.txt", text)) == ak.preset("yolov5", shapes=SHAPES)


def test_a_log_gives_its_last_anchors_and_its_size(sample, write):
    log = sample("autoanchor.log").read_text()
    coloured = (log.replace("9,12", "5,5") + log).replace(
        "AutoAnchor: ", "\x1b[34m\x1b[1mAutoAnchor: \x1b[0m"
    )
    assert ak.load_recipe(write("train.log", coloured)) == ak.preset("yolov5", shapes=SHAPES, image_size=416)


def test_twelve_anchors_are_taken_for_p6_with_a_warning(write):
    with pytest.warns(UserWarning, match=r"\[8, 16, 32, 64\]"):
        recipe = ak.load_recipe(write("a.txt", f"{LINE}, 400,500, 600,450, 900,800"))
    assert recipe.generator.shapes[3] == ((400, 500), (600, 450), (900, 800))


def test_a_comment_in_a_model_yaml_is_no_log(sample):
    commented = sample("yolov5.yaml", "anchors:", f"anchors:  # past_thr=0.472-mean: {LINE}")
    assert ak.load_recipe(commented).generator.strides == (4, 16)


def test_refusals(sample, write, refusal):
    assert "holds 8 anchors" in refusal(write("a.txt", LINE.removeprefix("9,12, ")))
    discarded = "Done (original anchors better than new anchors, proceeding with original anchors)"
    assert "kept the model's" in refusal(sample("autoanchor.log", "Done", discarded))
