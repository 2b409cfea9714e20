import numpy as np
import pytest

import anchorkit as ak
from anchorkit.analysis.label_errors.suspects import find_suspects
from anchorkit.detections import Detections

# Six rows of ten objects, 40 px wide and 100 px apart, with two classes in turn.
OBJECTS = np.array([[x, y, x + 40, y + 40] for y in range(0, 600, 100) for x in range(0, 1000, 100)], float)
CLASSES = np.arange(60) % 2
FOUND = Detections.from_arrays(0, OBJECTS + 1, np.linspace(0.95, 0.6, 60), CLASSES)


def labelled(boxes, classes, **keywords):
    return ak.Dataset.from_arrays([boxes], (700, 1100), [classes], **keywords)


def test_sound_labels_have_no_suspects():
    assert len(find_suspects(labelled(OBJECTS, CLASSES), FOUND)) == 0


def test_one_error_of_each_kind_outranks_the_models_own_weak_mistakes():
    boxes, classes = np.vstack([OBJECTS[1:], [50, 650, 90, 690]]), np.append(CLASSES[1:], 0)
    classes[0] = 0
    boxes[1] += 14
    junk = Detections.from_arrays(0, OBJECTS + 50, np.linspace(0.3, 0.01, 60), CLASSES)
    suspects = find_suspects(labelled(boxes, classes), Detections.concatenate([FOUND, junk]))
    first = set(zip(suspects.kinds[:4], suspects.boxes[:4], suspects.detections[:4], strict=True))
    assert first == {("missing", -1, 0), ("wrong-class", 0, 1), ("misplaced", 1, 2), ("spurious", 59, -1)}
    assert (np.diff(suspects.suspicion) <= 0).all()


def test_an_object_in_an_ignore_region_lacks_no_label():
    dataset = labelled(OBJECTS, CLASSES, iscrowd=[np.arange(60) == 0])
    assert len(find_suspects(dataset, FOUND)) == 0


@pytest.mark.parametrize(("labels", "detections"), [(0, 60), (60, 0), (0, 0)])
def test_nothing_to_compare_gives_no_suspects(labels, detections):
    dataset = labelled(OBJECTS[:labels], CLASSES[:labels], class_names=["a", "b"])
    assert len(find_suspects(dataset, FOUND[:detections])) == 0
