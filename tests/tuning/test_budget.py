from pathlib import Path

import pytest
import torch
from support.commands import run
from support.fit_data import lognormal_sides, scattered
from torch.utils.flop_counter import FlopCounterMode

import anchorkit as ak
from anchorkit.models.flops import multiply_adds
from anchorkit.tuning.sizing import stretched_within

TINY_BOXES = scattered(lognormal_sides(600, size=9), per_image=20)


def on_square_images(recipe):
    return multiply_adds(recipe, tuple(recipe.resize.place([(640, 640)]).padded[0].tolist()))


@pytest.mark.parametrize("name", ["retinanet", "fcos", "yolov5", "yolo26"])
def test_compute_is_what_torch_counts_in_the_detector(name):
    recipe = ak.preset(name, num_classes=3, image_size=(64, 96))
    detector = ak.Detector(recipe, pretrained=False).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        detector(torch.zeros(1, 3, *recipe.resize.input_size))
    assert 2 * multiply_adds(recipe) == pytest.approx(counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize(
    ("name", "budget"), [("retinanet", 1), ("fcos", None), ("yolox", 2), ("yolov8", 0.5)]
)
@pytest.mark.usefixtures("quick_fits")
@pytest.mark.slow
def test_candidates_keep_to_the_budget(name, budget):
    given = ak.preset(name, num_classes=1, image_size=256)
    fit = ak.fit(TINY_BOXES, given, budget=budget)
    assert fit.recipe in [one.recipe for one in fit.candidates]
    for one in fit.candidates:
        assert one.compute == pytest.approx(on_square_images(one.recipe) / on_square_images(given))
        assert one.compute <= 1.1 * (budget or 1)
    assert any("trial=True" in note for note in fit.notes)


@pytest.mark.slow
def test_tiny_boxes_get_a_finer_level_and_large_ones_keep_theirs():
    given = ak.preset("yolov8", image_size=384)
    fit = ak.fit(TINY_BOXES, given)
    assert fit.recipe.generator.strides[0] == 4 and fit.after.covered > fit.before.covered
    assert not any("IoU" in warning for warning in fit.warnings)
    large = scattered(lognormal_sides(300, size=120, spread=0.2), per_image=3)
    assert ak.fit(large, given).kept_current


@pytest.mark.parametrize("name", ["yolov8", "yolo26"])
@pytest.mark.slow
def test_ultralytics_builds_the_exported_geometry(name, tmp_path):
    from ultralytics import YOLO

    recipe, model = tmp_path / "fitted.yaml", tmp_path / f"{name}n-fitted.yaml"
    fitted = ak.fit(TINY_BOXES, ak.preset(name, image_size=256), budget=2).recipe
    ak.save_recipe(fitted, recipe)
    assert run("export", recipe, "--to", "ultralytics", "--out", model).code == 0
    assert f"imgsz={fitted.resize.input_size[0]}" in model.read_text()
    assert tuple(YOLO(model).model.stride.tolist()) == fitted.generator.strides
    assert ak.load_recipe(model).generator == fitted.generator


@pytest.mark.parametrize("name", ["yolov8", "yolo26"])
def test_the_stock_levels_export_as_the_stock_model(name, tmp_path):
    from ultralytics import YOLO

    model = tmp_path / f"{name}n-fitted.yaml"
    run("export", name, "--to", "ultralytics", "--out", model)
    ours, stock = (YOLO(source).model.state_dict() for source in (model, f"{name}n.yaml"))
    assert {key: value.shape for key, value in ours.items()} == {key: one.shape for key, one in stock.items()}


@pytest.mark.usefixtures("quick_fits")
def test_a_fitted_recipe_remembers_its_size(tmp_path):
    file = tmp_path / "fitted.yaml"
    ak.save_recipe(ak.fit(TINY_BOXES, ak.preset("yolov5", image_size=320)).recipe, file)
    assert run("show", file, "--image-size", 320).err == ""
    assert "320" in run("show", file, "--image-size", 160).err
    with pytest.warns(UserWarning, match="fitted"):
        ak.load_recipe(file).replace(image_size=160)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize(
    ("source", "network"),
    [
        (Path(__file__).parents[1] / "fixtures" / "run-v1", "test_efficientnet"),
        ("yolo26n.yaml image_size=128", "yolo26n.yaml"),
    ],
)
def test_compute_is_counted_on_the_network_that_the_recipe_came_from(source, network):
    [note] = [note for note in ak.fit(TINY_BOXES, source, budget=2).notes if note.startswith("Compute")]
    assert network in note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "multiple of the recipe's compute"),
        ({"budget": 1e-4}, "allows no input"),
        ({"epochs": 3}, "trial"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ak.AnchorkitError, match=message):
        ak.fit(TINY_BOXES, ak.preset("fcos", image_size=256), **options)


@pytest.mark.parametrize(("ratio", "size"), [(1 / 16, (512, 128)), (16, (128, 512)), (1 / 2, None)])
def test_thin_boxes_get_pixels_across_them_within_what_the_images_used(ratio, size):
    given, boxes = ak.preset("retinanet", image_size=256), scattered(lognormal_sides(100, 40, 0.1, ratio))
    stretched = stretched_within(given, boxes, on_square_images, 1.02 * on_square_images(given))
    assert (stretched and stretched.resize) == (size and ak.Stretch(size))  # Square images took 256 × 256.
