import pytest

import anchorkit as ak

ROWS = "\n  - [5,6, 8,14.5]\n  - [15,11, 30,61]"
ANCHORS = ak.ShapeAnchors([[(5, 6), (8, 14.5)], [(15, 11), (30, 61)]], [4, 16])


def test_strides_come_from_the_layers(sample):
    expected = ak.preset("yolov5", num_classes=7, generator=ANCHORS, level_weights=(4, 1))
    assert ak.load_recipe(sample("yolov5.yaml")) == expected


def test_rows_that_run_against_the_strides_are_reversed_as_yolov5_does(sample):
    assert ak.load_recipe(sample("yolov5.yaml", "[[6, 4]", "[[4, 6]")).generator == ANCHORS


def test_stated_strides_stand_in_for_an_unknown_layer(sample):
    assert (
        ak.load_recipe(sample("yolov5.yaml", "C3", "CBAM", "nc:", "strides: [4, 16]\nnc:")).generator
        == ANCHORS
    )


def test_a_count_of_anchors_gets_stand_ins_and_a_warning(sample):
    with pytest.warns(UserWarning, match="AutoAnchor"):
        assert ak.load_recipe(sample("yolov5.yaml", ROWS, " 3")).generator.anchors_per_cell == (3, 3)


def test_a_p6_model_is_told_of_its_input_size(sample):
    with pytest.warns(UserWarning, match="1280"):
        recipe = ak.load_recipe(sample("yolov5.yaml", "[32, 3, 2]", "[32, 3, 8]"))
    assert recipe.generator.strides == (16, 64)


def test_the_first_releases_name_no_sources_for_detect(sample):
    outputs = (
        "  - [-1, 1, nn.Conv2d, [na * (nc + 5), 1, 1]]\n  - [4, 1, nn.Conv2d, [na*(nc+5), 1, 1, 0]]\n  - [[]"
    )
    recipe = ak.load_recipe(sample("yolov5.yaml", "  - [[6, 4]", outputs, "C3", "BottleneckCSP"))
    assert recipe.generator == ANCHORS


def test_yolov7s_layers_and_its_auxiliary_head(sample):
    layers = "Focus, [16, 3]", "ReOrg, []", "GhostConv, [64, 3, 2]", "DownC, [64]", "C3, [32]", "SP, [5]"
    path = sample("yolov5.yaml", *layers, "[[6, 4], 1, Detect", "[[6, 4, 2, 4], 1, IAuxDetect")
    with pytest.warns(UserWarning, match="OTA"):
        assert ak.load_recipe(path).generator == ANCHORS


def test_a_hyperparameter_file_is_told_apart(write, refusal):
    assert "hyperparameter file" in refusal(write("hyp.yaml", "anchor_t: 4.0\nanchors: 3.412"))


def test_three_bare_rows_get_the_usual_strides(write):
    with pytest.warns(UserWarning, match="8, 16 and 32"):
        assert ak.load_recipe(write("a.yaml", "anchors: [[1, 2], [3, 4], [5, 6]]")).generator.strides == (
            8,
            16,
            32,
        )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (ROWS, "", "has no 'anchors'"),
        (ROWS, ROWS + "\n  - [90,90, 99,99]", "3 rows but there are 2 levels"),
        ("14.5", "14,5", "hold [5, 4] numbers"),
        ("5,6", "5,-6", "anchors is"),
        ("nc: 7", "", "nc is missing"),
        ("C3", "MyBlock", "layer 2 is 'MyBlock'"),
        ("Detect", "IBin", "'IBin'"),
        ("[nc, anchors]", "[3, anchors]", "nc and anchors"),
        ("[[-1, 2]", "[[-1, 3]", "layer 6 (Concat)"),
        ("[[6, 4]", "[[6, 40]", "not all earlier layers"),
        ("nc:", "strides: [8, 16]\nnc:", "The layers give [4, 16]"),
    ],
)
def test_refusals(sample, refusal, old, new, named):
    assert named in refusal(sample("yolov5.yaml", old, new))
