import pytest

from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROWS = "a.jpg,200,100,细胞,10.5,20,40,60\nb.jpg,200,100,ant,1,2,3,4\na.jpg,200,100,ant,5,6,7,8\n"
KERAS = "a.jpg,10.5,20,40,60,细胞\nb.jpg,1,2,3,4,ant\na.jpg,5,6,7,8,ant\n"
SPELLINGS = {
    "plain": lambda text: text.rstrip(),
    "windows": lambda text: "\ufeff" + text.replace("\n", " \r\n,,,\r\n\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";").replace("10.5", "10,5"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: text.replace("ant", '"ant"').replace("filename", '"File Name"'),
    "title": lambda text: "Survey, 2024\n\n" + text.replace("xmin", "X_MIN"),
    "total": lambda text: text + "Total,,,,16,,,\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("text", [HEADER + ROWS, ROWS, KERAS], ids=["tensorflow", "no header", "keras"])
def test_spellings_read_the_same(tree, records, text, spelling):
    dataset = read_dataset(tree({"a.CSV": SPELLINGS[spelling](text)}), default_image_size=(100, 200))
    assert records(dataset) == [
        ("a.jpg", "细胞", [10.5, 20, 40, 60]),
        ("a.jpg", "ant", [5, 6, 7, 8]),
        ("b.jpg", "ant", [1, 2, 3, 4]),
    ]
    assert (dataset.image_sizes.tolist(), dataset.skipped) == ([[100, 200]] * 2, ())


def test_keras_classes_empty_images_and_sizes_from_files(tree):
    root = tree(
        {
            "set/annotations_val.csv": "C:\\old\\c.jpg,,,,,\n" + KERAS + "b.jpg,1,2,3,4,bee\n",
            "set/classes.csv": "ant,1\nunused,2\n细胞,0",
            **{f"photos/{name}.jpg": (70, 80) for name in "abc"},
        }
    )
    with pytest.raises(AnchorkitError, match=r"images option .* default_image_size"):
        read_dataset(root / "set")
    dataset = read_dataset(root / "set", images=root / "photos")
    assert (dataset.class_names, dataset.splits) == (("细胞", "ant", "unused"), ("val",))
    assert (dataset.offsets.tolist(), dataset.image_sizes.tolist()) == ([0, 0, 2, 3], [[70, 80]] * 3)
    assert [record[:2] for record in dataset.skipped] == [("unknown class", "annotations_val.csv, line 5")]


def test_bad_rows_are_skipped_counted_and_located(tree):
    bad = ["a.jpg,200,100,ant,n/a,2,3,4", "a.jpg,200,100,ant,1,2", 'a.jpg,200,100,ant,1,2,"1,234",4']
    bad += [",200,100,ant,1,2,3,4", "a.jpg,200,100,ant,1,2,3,4,5"]
    dataset = read_dataset(tree({"a.csv": HEADER + ROWS + "\n".join(bad)}))
    assert len(dataset.boxes) == 3
    assert [record[:2] for record in dataset.skipped] == [
        ("malformed", f"a.csv, line {n}") for n in range(5, 10)
    ]
    assert "thousands" in dataset.skipped[2].detail


def test_doubtful_rows_are_warned_of(tree):
    rows = "a.jpg,201,100,Ant,1,2,3,4\na.jpg,200,100,caf\u00e9,1,2,3,4\na.jpg,200,100,cafe\u0301,1,2,3,4"
    dataset = read_dataset(tree({"a.csv": HEADER + ROWS + rows}))
    assert dataset.class_names == ("Ant", "ant", "café", "细胞")
    assert "another size than its first row: a.csv, line 5" in dataset.warnings[0]
    assert "Ant / ant" in dataset.warnings[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,a,b,c,d,class\n" + KERAS, "line 1: unknown columns file, a, b, c, d"),
        (HEADER + 'a.jpg,200,100,"ant,1,2,3,4\n' + ROWS, "line 2: .*quotes"),
        (HEADER + "a.jpg,200,100,ant,0.1,0.2,0.3,0.4", "line 2: .*normalised"),
        ((HEADER + ROWS).encode("gbk"), "line 2: not UTF-8"),
        ("epoch,loss\n1,0.5", "no columns of box corners"),
    ],
    ids=range(5),
)
def test_files_that_cannot_be_used(tree, content, message):
    with pytest.raises(AnchorkitError, match=f"a.csv.*{message}"):
        read_dataset(tree({"a.csv": content}) / "a.csv")


@pytest.mark.parametrize(
    "text",
    [
        "file,left,top,width,height\na.jpg,120,60,40,30",
        "file,x_center,y_center,w,h\na.jpg,140,75,40,30",
        "file,width,height,x,y,width,height\na.jpg,200,100,140,75,40,30\nb.jpg,200,100,190,90,20,20",
        "image_id,width,height,x,y,w,h\na,200,100,120,60,40,30\nb,200,100,0,0,40,30",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,120,60,40,30,a.jpg",
        'image_id,width,height,bbox,source\na,200,100,"[120.0, 60.0, 40.0, 30.0]",usask',
        'image,box\na.jpg,"(120, 60, 160, 90)"',
        'image,boxes\na.jpg,"[[120, 60, 160, 90], [1, 2, 3, 4]]"',
        "image,x0,y0,x1,y1\na.jpg,120,60,160,90",
        "image,x0,y0,x1,y1,x2,y2,x3,y3\na.jpg,130,60,160,70,150,90,120,80",
        "image,x1,x2,x3,x4,y1,y2,y3,y4\na.jpg,130,160,150,120,60,70,90,80",
        "a.jpg,130,60,160,70,150,90,120,80,cat",
        "a.jpg,120,60,160,90,3,200,100",
        "a.jpg,200,100,3,120,60,160,90",
        "a.jpg,120,60,40,30,cat\nb.jpg,9,5,4,40,cat",
    ],
)
def test_the_header_or_the_values_settle_what_a_box_means(tree, text):
    dataset = read_dataset(tree({"a.csv": text}), default_image_size=(100, 200))
    assert (dataset.boxes[0].tolist(), dataset.skipped) == ([120, 60, 160, 90], ())
    assert dataset.image_sizes[0].tolist() == [100, 200]


@pytest.mark.parametrize(
    ("text", "box_format", "box"),
    [
        ("file,x,y,w,h\na.jpg,50,40,20,10", "cxcywh", [40, 35, 60, 45]),
        ("file,bbox\na.jpg,10 20 30 40", "XYWH", [10, 20, 40, 60]),
        ("a.jpg,50,40,20,10,cat", "xywh", [50, 40, 70, 50]),
        ("file,x1,y1,x2,y2\na.jpg,50,40,20,10", "xywh", [50, 40, 70, 50]),
    ],
)
def test_otherwise_the_option_does(tree, text, box_format, box):
    root = tree({"a.csv": text, "a.jpg": (100, 200)})
    with pytest.raises(AnchorkitError, match="box_format="):
        read_dataset(root)
    assert read_dataset(root, box_format=box_format).boxes.tolist() == [box]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x1,y1,x2,y2,slide\n1,2,3,4,a", "no image column among x1, y1, x2, y2, slide"),
        (HEADER + "a.jpg,200001,100,ant,1,2,3,4", "200,001 wide and 100 high, past the limit of 200,000"),
        (HEADER + "a.jpg,200,100,ant,a,b,c,d", "none of its 1 records .* line 2 is skipped as malformed"),
    ],
)
def test_refusals_name_their_cause(tree, text, message):
    with pytest.raises(AnchorkitError, match=message):
        read_dataset(tree({"a.csv": text}) / "a.csv")


def test_an_image_found_by_name_that_puts_boxes_outside_is_named(tree):
    root = tree({"a.csv": KERAS + "a.jpg,300,300,400,400,ant", "icons/a.jpg": (64, 32), "b.jpg": (9, 9)})
    assert "puts boxes outside (see the images option): icons/a.jpg (64x32)" in read_dataset(root).warnings[0]
