from types import SimpleNamespace

import pytest

from anchorkit.data.class_names import dataset_labels, same_classes


@pytest.mark.parametrize(
    ("names", "others", "expected"),
    [
        (["traffic light", "TV", "dog"], ["tvmonitor", "Traffic_Light"], [1, 0, -1]),
        (["class_0", "class1", "2"], ["Class 2", "1", "0"], [2, 1, 0]),
        (["cafe\u0301"], ["Café"], [0]),
        (["a", "A"], ["A"], [-1, 0]),
        (["B-", "1-2", "-1"], ["B", "12", "1"], [-1, -1, -1]),
        (["car"], ["Car", "CAR"], [-1]),
    ],
)
def test_names_match_whatever_their_spelling_unless_that_is_ambiguous(names, others, expected):
    assert same_classes(names, others).tolist() == expected


@pytest.mark.parametrize(
    ("model", "data", "expected", "warning"),
    [
        ({0: "0", 1: "1"}, {0: "class_0", 1: "class_1", 2: "class_2"}, [0, 1], None),
        ({0: "cat", 1: "dog"}, {0: "dog", 1: "eel"}, [-1, 0], None),
        ({0: "cat", 1: "dog"}, {0: "ant", 1: "eel"}, [-1, -1], None),
        ({0: "0", 1: "1", 2: "10"}, {0: "10", 1: "1", 2: "0"}, [2, 1, 0], None),
        ({0: "0", 1: "1"}, {5: "cat", 7: "dog"}, [0, 1], "model's.*by order"),
        ({0: "0", 1: "1"}, {0: "pets", 1: "cat", 2: "dog"}, [1, 2], "model's.*by order"),
        ({1: "1", 2: "2", 3: "3"}, {1: "cat", 3: "dog"}, [0, -1, 1], "model's.*by id"),
        ({1: "1", 2: "2"}, {0: "class_0", 1: "class_1"}, [0, 1], "by order"),
        ({1: "cat", 2: "dog"}, {0: "class_0", 1: "class_1"}, [0, 1], "dataset's.*by order"),
        ({1: "cat", 2: "dog", 3: "eel"}, {0: "class_0", 1: "class_1"}, [0, 1, -1], "dataset's.*by id"),
    ],
)
def test_classes_with_no_names_match_by_number(model, data, expected, warning, recwarn):
    dataset = SimpleNamespace(class_names=tuple(data.values()), category_ids=tuple(data), labels=[1])
    arguments = tuple(model.values()), tuple(model), dataset
    assert dataset_labels(*arguments).tolist() == expected
    if warning:
        with pytest.warns(UserWarning, match=warning):
            dataset_labels(*arguments)
    else:
        assert not recwarn
