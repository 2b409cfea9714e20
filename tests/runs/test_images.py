import pytest

import anchorkit as ak
from anchorkit.runs.fingerprint import digest
from anchorkit.runs.images import ImageRecord, RunImages, image_records

NO_BOXES = digest()
RUN = RunImages(
    training=[
        ImageRecord("train/1.jpg", "boxes1", "bytes1"),
        ImageRecord("train/2.jpg", "boxes2", "bytes2"),
        ImageRecord("train/3.jpg", "boxes3", "bytes3"),
        ImageRecord("train/4.jpg", NO_BOXES, "bytes4"),
    ],
    validation=[ImageRecord("val/1.jpg", "boxes1", "bytes5")],
    earlier=[ImageRecord("old.jpg", "boxes6", "bytes6")],
)


@pytest.mark.parametrize(
    ("image", "trained"),
    [
        pytest.param(("other.png", "new", "bytes2"), True, id="renamed and relabelled"),
        pytest.param(("moved/2.PNG", "boxes2", "new"), True, id="re-encoded"),
        pytest.param(("2_jpg.rf.81f.jpg", "boxes2", "new"), True, id="renamed and re-encoded"),
        pytest.param(("old.jpg", "boxes6", "bytes6"), True, id="from an earlier run"),
        pytest.param(("1.jpg", "boxes1", "bytes5"), False, id="a fixed camera's validation image"),
        pytest.param(("train/2.jpg", "new", "new"), False, id="another dataset's namesake"),
        pytest.param(("train/4.jpg", NO_BOXES, "new"), False, id="another dataset's background"),
    ],
)
def test_a_training_image_is_recognised(image, trained):
    assert RUN.trained_among([ImageRecord(*image)]).tolist() == [trained]


def test_a_resized_copy_is_recognised_by_its_name_and_the_places_of_its_boxes():
    names = ["a.png", "b.png"]
    large = ak.Dataset.from_arrays([[[101, 51, 303, 255]]] * 2, (600, 800), image_names=names)
    small = ak.Dataset.from_arrays(
        [[[50, 26, 152, 128]], [[60, 26, 152, 128]]], (300, 400), image_names=names
    )
    assert RunImages(training=image_records(large)).trained_on(small).tolist() == [True, False]


def test_a_name_is_enough_once_the_dataset_is_recognised():
    images = [*RUN.training[:2], ImageRecord("train/3.jpg", "new", "new"), ImageRecord("7.jpg", "7", "7")]
    assert RUN.trained_among(images).tolist() == [True, True, True, False]
    assert RUN.changes_in([*images, *RUN.validation]) == (
        "1 image gone or unreadable ('train/4.jpg'); 1 image new ('7.jpg'); 1 image with other boxes "
        "('train/3.jpg'); 1 image whose file has changed ('train/3.jpg')"
    )
