import json
import shlex

import pytest
from support.commands import run
from support.results import scattered, write_labels

import anchorkit as ak
from anchorkit.recipes.changes import with_changes


@pytest.mark.parametrize(
    ("changes", "keywords"),
    [
        (["assigner=atss"], {"assigner": ak.ATSSAssigner()}),
        (
            [" Assigner = ATSS", "assigner.candidates_per_level=5"],
            {"assigner": ak.ATSSAssigner(candidates_per_level=5)},
        ),
        (["offset=0.5", "max-detections=1000"], {"offset": 0.5, "max_detections": 1000}),
        (["ratios=0.2,1,5"], {"ratios": (0.2, 1, 5)}),
        (["nms=none"], {"nms": None}),
        (["max_detections=0100"], {"max_detections": 100}),
    ],
)
def test_a_change_is_the_keyword_of_its_name(changes, keywords):
    assert with_changes(ak.preset("retinanet"), changes) == ak.preset("retinanet", **keywords)


@pytest.mark.parametrize("name", ak.presets())
def test_every_preset_takes_a_finer_level(name):
    given = ak.preset(name)
    strides = with_changes(given, ["finer_level=true"]).generator.strides
    assert strides == (given.generator.strides[0] // 2, *given.generator.strides)


@pytest.mark.parametrize("name", ak.presets())
def test_every_preset_takes_a_coarser_level_and_gives_it_back(name):
    given = ak.preset(name)
    strides = given.generator.strides
    coarser = with_changes(given, ["coarser_level=true"])
    assert coarser.generator.strides == (*strides, 2 * strides[-1])
    dropped = with_changes(coarser, [f"drop_level={2 * strides[-1]}"])
    assert dropped.anchors().boxes.equal(given.anchors().boxes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["drop_level=16"], "finest or the coarsest"),
        (["drop_level=12"], "No level has the stride 12"),
        (["drop_level=8,16,32,64,128"], "every level"),
        (["ratios=1:2"], "ratios"),
        (["offset"], "Give NAME=VALUE"),
        (["ofset=0.5"], "offset"),
        (["assigner=astt"], "ATSSAssigner"),
        (["offset=half"], "offset"),
        (["offset=0", "offset=0.5"], "two values"),
        (["ratios=[1"], "brackets"),
        (["offset=!!python/name:os.system"], "not a number, a word or a list"),
        (["box_head.max_detections=5"], "no part 'box_head'"),
    ],
)
def test_a_bad_change_is_named(changes, message):
    with pytest.raises(ak.AnchorkitError, match=f"--set .*{message}"):
        with_changes(ak.preset("retinanet"), changes)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "yolov5"])
def test_each_remedys_option_gives_what_the_audit_promised(name, tmp_path):
    labels = write_labels(tmp_path / "labels.json", scattered(sides=(3, 30)))
    command = "audit", labels, "--recipe", name, "--json"
    remedies = [
        one for one in json.loads(run(*command).out)["advice"]["remedies"] if one["kind"] != "fitted-anchors"
    ]
    assert len(remedies) > 1
    for remedy in remedies:
        assert (
            json.loads(run(*command, "--no-advice", *shlex.split(remedy["options"])).out)["covered"]
            == remedy["covered"]
        )
