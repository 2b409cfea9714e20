import dataclasses
from pathlib import Path

import pytest

import anchorkit as ak
from anchorkit.part import Part
from anchorkit.recipes.file import _PARTS
from anchorkit.recipes.own_parts import OwnCriterion, OwnPart
from anchorkit.settings import Settings

STORED = Path(__file__).parents[1] / "fixtures" / "recipe-v1.yaml"


def round_trip(recipe, folder):
    ak.save_recipe(recipe, folder / "recipe.yaml")
    return ak.load_recipe(folder / "recipe.yaml")


def edited(folder, old, new):
    text = STORED.read_text(encoding="utf-8")
    assert old in text
    (folder / "edited.yaml").write_bytes(text.replace(old, new).encode())
    return folder / "edited.yaml"


@pytest.mark.parametrize("name", ak.presets())
def test_every_preset_loads_back_equal(name, tmp_path):
    back = round_trip(ak.preset(name), tmp_path)
    assert back == ak.preset(name) and back.name == name


@pytest.mark.parametrize("assigner", [ak.ATSSAssigner(5), ak.WassersteinAssigner(2)])
def test_swapped_parts_load_back_equal(assigner, tmp_path):
    recipe = ak.preset("retinanet", assigner=assigner, box_loss=ak.IoULoss("diou"), sizes=[1 / 3, 1e-5, 1e9])
    assert round_trip(recipe, tmp_path) == recipe


@pytest.mark.parametrize(
    "name", ["细胞", "1e3", "null", "(1, 2)", "a: b\n[net]\nmodel = 1", "\x85\x1b", "!!set", ""]
)
def test_a_name_stays_text(name, tmp_path):
    assert round_trip(ak.preset("yolov5", name=name), tmp_path).name == name


def test_the_stored_file_of_format_1_opens():
    recipe = ak.load_recipe(STORED)
    assert recipe.name == "细胞 v1"
    assert recipe == ak.preset(
        "faster-rcnn",
        num_classes=3,
        sizes=[[12.5, 20], [30, 45], [64, 90], [128, 180], [256, 360]],
        ratios=[0.25, 1, 4],
        border=ak.Border(8, before_matching=True),
        guarantee=True,
    )


def test_every_part_can_be_stored():
    def parts(base):
        for part in base.__subclasses__():
            yield part
            yield from parts(part)

    ours = {
        part for part in parts(Part) if part.__module__.startswith("anchorkit.") and part.__name__[0] != "_"
    }
    assert ours - {Settings, ak.MatchRule, OwnPart, OwnCriterion} == set(
        _PARTS.values()
    )  # no recipe holds those


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "  \r\n\r\n"),
        ("# A recipe", "\ufeff# A recipe"),
        ("assigner:\n  type: IoUAssigner", "Assigner:\n  TYPE: iouassigner"),
        ("promotion: ties", "promotion: Ties"),
        ("positive_iou: 0.7", "positive_iou: 7e-1"),
        ("  offset: 0.0\n", ""),
    ],
)
def test_a_file_reads_the_same_however_it_was_typed(old, new, tmp_path):
    assert ak.load_recipe(edited(tmp_path, old, new)) == ak.load_recipe(STORED)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  ratios:", "  ratio:", "unknown key 'generator.ratio'. Did you mean 'ratios'?"),
        ("num_classes:", "num_clases:", "Did you mean 'num_classes'?"),
        ("[4, 8, 16, 32, 64]", "[8, 16, 32, 64]", "in generator, sizes has 5 entries but there are 4 levels"),
        ("type: IoUAssigner", "type: IoUAsigner", "Did you mean 'IoUAssigner'?"),
        ("type: IoUAssigner", "type: collections.Counter", "not a known part"),
        ("type: IoUAssigner", "type: !!python/name:print ''", "python/name:print"),
        ("  type: IoUAssigner\n", "", "'assigner.type' is missing"),
        ("  strides: [4, 8, 16, 32, 64]\n", "", "'generator.strides' is missing"),
        (
            "type: Border\n  margin: 8.0\n  before_matching: true",
            "type: NMS",
            "must be an instance of Border",
        ),
        ("positive_iou: 0.7", "positive_iou: 0,7", "positive_iou cannot be '0,7'"),
        ("positive_iou: 0.7", "positive_iou: .nan", "positive_iou cannot be nan"),
        ("positive_fraction: 0.25", "positive_fraction: 25", "in box_head.sampler,"),
        ("promotion: ties", "promotion: tie", "Did you mean 'ties'?"),
        ("num_classes: 3", "num_classes: 3\nnum_classes: 4", "given twice"),
        ("anchorkit_recipe: 1", "anchorkit_recipe: 2", "Upgrade anchorkit"),
        ("anchorkit_recipe: 1", "anchorkit_recipe: yes", "Set it to 1"),
        ("anchorkit_recipe: 1", "", "'anchorkit_recipe: 1' is missing"),
    ],
)
def test_a_mistake_is_named_with_its_fix(old, new, message, tmp_path):
    with pytest.raises(ak.AnchorkitError) as caught:
        ak.load_recipe(edited(tmp_path, old, new))
    assert message in str(caught.value) and "edited.yaml" in str(caught.value)


def test_a_users_own_part_is_not_saved_and_nothing_is_lost(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class IoUAssigner(ak.IoUAssigner):
        pass

    path = tmp_path / "recipe.yaml"
    path.write_text("before")
    with pytest.raises(ak.AnchorkitError, match=r"replace\(assigner="):
        ak.save_recipe(ak.preset("retinanet", assigner=IoUAssigner()), path)
    assert path.read_text() == "before"
