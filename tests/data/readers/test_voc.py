import pytest

from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError


def thing(name="cat", xmin="10.5", extra=""):
    corners = f"<xmax>40</xmax><xmin>{xmin}</xmin><ymin>20</ymin><ymax>60</ymax>"
    return f"<object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object>"


def voc(filename="a.jpg", things=None, width=200):
    size = f"<size><width>{width}</width><height>100</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>\n{things or thing()}{size}</annotation>"


@pytest.mark.parametrize(
    "content",
    [
        voc(),
        "\ufeff" + voc().replace("\n", " \r\n\r\n"),
        voc().replace("xmin>", "XMin>").replace("object>", "Object>"),
        voc().replace("<annotation>", '<annotation xmlns="urn:x" verified="yes">'),
        voc(things=thing(" cat\n", "10,5")),
        voc(things=thing(extra="<difficult>1</difficult>" + thing("head", "11").replace("object", "part"))),
    ],
    ids=["plain", "windows", "case", "namespace", "decimal comma", "parts"],
)
def test_spellings_read_the_same(tree, records, content):
    dataset = read_dataset(tree({"a.XML": content}))
    assert records(dataset) == [("a.jpg", "cat", [10.5, 20, 40, 60])]
    assert (dataset.image_sizes.tolist(), dataset.skipped) == ([[100, 200]], ())


def test_image_sets_give_the_splits(tree):
    root = tree(
        {
            **{f"VOC/Annotations/{name}.xml": voc(f"{name}.jpg") for name in "abcd"},
            "VOC/JPEGImages/a.jpg": (100, 200),
            "VOC/ImageSets/Main/train.txt": "a\r\nb \r\n\r\ngone\r\n",
            "VOC/ImageSets/Main/val.txt": "b\nc",
            "VOC/ImageSets/Main/trainval.txt": "a\nb\nc",
            "VOC/ImageSets/Main/cat_test.txt": "d -1",
        }
    )
    dataset = read_dataset(root)
    assert (dataset.image_splits, dataset.splits) == (("train", "train", "val", ""), ("train", "val"))
    assert dataset.image_paths[0] == root / "VOC/JPEGImages/a.jpg"
    assert "counted once: b.jpg" in dataset.warnings[0]
    assert "no XML file: gone" in dataset.warnings[1]
    assert read_dataset(root / "VOC/Annotations", split="val").image_names == ("b.jpg", "c.jpg")


def test_a_missing_size_comes_from_the_image_or_the_option(tree):
    root = tree({"새.xml": voc("old name.jpg", width=0), "새.PNG": (70, 80), "b.xml": voc("b.jpg", width="")})
    dataset = read_dataset(root)
    assert (dataset.image_names, dataset.image_sizes.tolist()) == (("새.PNG",), [[70, 80]])
    assert dataset.skipped_counts == {"no image size": 1}
    assert read_dataset(root, default_image_size=(90, 95)).image_sizes.tolist() == [[90, 95], [70, 80]]


def test_bad_objects_and_broken_files_are_counted(tree):
    things = (
        thing("zebra") + thing(xmin="left") + thing("") + "<object><name>x</name></object>" + thing("ant")
    )
    dataset = read_dataset(tree({"a.xml": voc(things=things), "b.xml": voc(things=thing("R&D") * 2)}))
    assert (dataset.class_names, dataset.labels.tolist()) == (("ant", "zebra"), [1, 0])
    assert [record[:2] for record in dataset.skipped] == [
        ("malformed", "a.xml, object 2"),
        ("unknown class", "a.xml, object 3"),
        ("malformed", "a.xml, object 4"),
        ("malformed", "b.xml, object 1"),
        ("malformed", "b.xml, object 2"),
    ]
    assert "b.xml" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "declares entities"),
        ("<dataset><image/></dataset>", "starts with <dataset>"),
        ("", "no element found"),
    ],
)
def test_files_that_cannot_be_used(tree, content, message):
    with pytest.raises(AnchorkitError, match=f"a.xml: .*{message}"):
        read_dataset(tree({"a.xml": content}) / "a.xml")


@pytest.mark.parametrize(
    ("folders", "train", "test"),
    [(("a", "b"), "a\\0.jpg", "/old/JPEGImages/b/0.jpg"), (("train", "test"), "0", "0")],
)
def test_one_stem_in_two_splits(tree, folders, train, test):
    files = {f"Annotations/{folder}/0.xml": voc("0.jpg") for folder in folders}
    files |= {f"JPEGImages/{folder}/0.jpg": (100, 200) for folder in folders}
    root = tree(files | {"ImageSets/Main/train.txt": train, "ImageSets/Main/test.txt": test})
    for folder, split in zip(folders, ("train", "test"), strict=True):
        assert list(read_dataset(root, split=split).image_paths) == [root / f"JPEGImages/{folder}/0.jpg"]


def test_a_stem_that_could_mean_either_folder_is_refused(tree):
    files = {f"Annotations/{folder}/0.xml": voc("0.jpg") for folder in "ab"}
    with pytest.raises(AnchorkitError, match="several splits list '0'"):
        read_dataset(tree(files | {"ImageSets/Main/train.txt": "0", "ImageSets/Main/test.txt": "0"}))


def test_one_transposed_size_has_the_others_checked(tree):
    low = thing().replace(">60<", ">190<").replace(">20<", ">150<")
    files = {
        "a.xml": voc(things=low),
        "b.xml": voc("b.jpg"),
        "c.xml": voc("c.jpg"),
        "d.xml": voc("d.jpg", low),
    }
    dataset = read_dataset(tree(files | {"a.jpg": (200, 100), "b.jpg": (200, 100), "c.jpg": (100, 200)}))
    assert dataset.image_sizes.tolist() == [[200, 100], [200, 100], [100, 200], [100, 200]]
    assert dataset.warnings[0].endswith("is used: a.jpg, b.jpg.") and "transposed" in dataset.warnings[1]
