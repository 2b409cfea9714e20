import pytest

import anchorkit as ak

pytestmark = pytest.mark.filterwarnings("ignore:.*either darknet")
ANCHORS = ak.ShapeAnchors([[(10, 14), (23, 27)], [(81, 82), (135, 169), (344, 319.5)]], [8, 32])
V4 = "iou_thresh=0.213\niou_loss=ciou\niou_normalizer=0.07\nnms_kind=greedynms\nmax_delta=5\nnum=5"


def test_masks_and_strides(sample):
    expected = ak.preset("yolov3", num_classes=7, generator=ANCHORS, image_size=(320, 416))
    assert ak.load_recipe(sample("darknet.cfg")) == expected


def test_the_forks_keys_give_yolov4s_rules(sample):
    path = sample("darknet.cfg", "num=5", V4, "mask = 0,1", "mask = 0,1\nscale_x_y = 1.2")
    assert ak.load_recipe(path) == ak.preset(
        "yolov4", num_classes=7, generator=ANCHORS, image_size=(320, 416), scale_xy=(1.2, 1)
    )


def test_scaled_yolov4(sample):
    keys = "num=5\nnew_coords=1\nscale_x_y=2.0\nobjectness_smooth=1"
    with pytest.warns(UserWarning, match="objectness_smooth"):
        recipe = ak.load_recipe(sample("darknet.cfg", "num=5", keys, "[net]", "[net]\nletter_box=1"))
    assert (recipe.coder, recipe.resize) == (ak.CellCoder(2, "squared"), ak.Letterbox((320, 416)))


def test_comments_and_a_trailing_comma(sample):
    path = sample("darknet.cfg", "319.5", "319.5,  # mine\n; old=1")
    assert ak.load_recipe(path).generator == ANCHORS


def test_bare_sections_get_the_usual_strides(write):
    heads = "".join(f"[yolo]\nmask={mask}\nnum=2\nanchors=9,9, 90,90\n" for mask in (1, 0))
    with pytest.warns(UserWarning, match=r"\[32, 16\]"):
        recipe = ak.load_recipe(write("a.cfg", "[net]\nwidth=64\nheight=64\n" + heads))
    assert recipe.generator == ak.ShapeAnchors([[(9, 9)], [(90, 90)]], [16, 32])


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("mask = 0,1", "mask = 0,5", "from 0 to 4"),
        ("num=5", "num=6", "anchors has 10 numbers"),
        ("319.5", "319,5", "anchors has 11 numbers"),
        ("14,  23", "14;  23", "anchors is"),
        ("0,1\nanchors = 10", "0,1\nanchors = 11", "Another [yolo] layer differs"),
        ("num=5", "num=5\ntruth_thresh=.9", "truth_thresh is 0.9"),
        ("num=5", "num=5\niou_thresh_kind=giou", "iou_thresh_kind is 'giou'"),
        ("ignore_thresh", "ignore_tresh", "Did you mean 'ignore_thresh'?"),
        ("width=416", "width=416\nwidth=608", "width is 'given twice'"),
        ("width=416", "", "width is missing"),
        ("width=416", "width=400", "input's size"),
        ("width=416", "width 416", "line 2: 'width 416'"),
        ("[yolo]", "[region]", "[region] at line 27"),
        ("[shortcut]", "[implicit_add]", "[implicit_add] at line 24"),
        ("layers = -2", "layers = 50", "only 6 layers"),
        ("[yolo]", "[dropout]", "no [yolo] layer"),
    ],
)
def test_refusals(sample, refusal, old, new, named):
    assert named in refusal(sample("darknet.cfg", old, new))
