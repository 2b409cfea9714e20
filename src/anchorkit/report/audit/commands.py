"""Builds the commands that come after an audit, in the terms of the user's own trainer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from anchorkit.analysis.audit.advice import Remedy, size_option
from anchorkit.analysis.audit.result import Audit
from anchorkit.data.dropped import has_upright_rows
from anchorkit.report.steps import NextStep, command, convert_to_tiles, flags, tile_flags, unused_name


class AuditRequest(NamedTuple):
    """How the user named the audit's inputs. From Python they have no names, so placeholders stand in.

    Attributes:
        data: the dataset's path, and the options for reading it.
        recipe: the value of --recipe.
        changes: the values of --set.
        image_size: the value of --image-size.
        tiles: the words that name the tiles of the audit.
    """

    data: tuple[str, ...] = ("DATA",)
    recipe: str = "RECIPE"
    changes: tuple[str, ...] = ()
    image_size: str | None = None
    tiles: tuple[str, ...] = ()


def remedy_name(remedy: Remedy, audit: Audit) -> str:
    """Return a remedy as this user would name it."""
    if audit.trainer == "ultralytics" and remedy.kind == "finer-level":
        return f"a {level_name(remedy.recipe.generator.strides[0])} level"
    if audit.trainer == "ultralytics" and remedy.image_size:
        return f"imgsz={max(remedy.recipe.resize.input_size)}"
    return remedy.change


def level_name(stride: int) -> str:
    """Return the field's name for a level: P2 has a stride of 4, P3 of 8, and so on."""
    return f"P{stride.bit_length() - 1}" if stride.bit_count() == 1 else f"stride-{stride}"


def next_steps(audit: Audit, request: AuditRequest) -> Iterator[NextStep]:
    """Yield the commands that act on the audit's best remedy. Each runs as printed."""
    remedy = audit.advice.best if audit.advice else None
    tiles = audit.tiles or (remedy and remedy.tiles)
    if tiles and tiles.per_image > 1:
        request = request._replace(tiles=tuple(tile_flags(tiles.tiling)))
        if any(audit.dataset.image_paths):
            yield _tiles_step(audit, request)
    elif _needs_yolo_obb(audit):
        convert = command("convert", *request.data, "--to", "yolo-obb", "--out", unused_name("obb"))
        yield NextStep("Ultralytics' OBB task needs four corners in every row. This writes them:", convert)
    if remedy is None or remedy.tiles:
        return
    if audit.trainer == "ultralytics":
        yield from _ultralytics_steps(audit, remedy, request)
    elif remedy.kind == "fitted-anchors":
        yield NextStep(
            "Fit the anchors to your data:", _fit(request, "--out", unused_name("fitted", ".yaml"))
        )
    else:
        search = _fit(request, "--budget", "2", "--out", unused_name("fitted", ".yaml"))
        yield NextStep("Search for better levels and an input size, within twice the compute:", search)


def _needs_yolo_obb(audit: Audit) -> bool:
    """Tell whether Ultralytics would refuse these labels for an OBB model, though they have angles."""
    dataset = audit.dataset
    if not (audit.recipe.oriented and audit.trainer == "ultralytics" and dataset.oriented_boxes is not None):
        return False
    return any(dataset.image_paths) and (not dataset.label_files or has_upright_rows(dataset))


def _tiles_step(audit: Audit, request: AuditRequest) -> NextStep:
    is_preset = not Path(request.recipe).exists()
    if audit.trainer in (None, "anchorkit") or (is_preset and audit.trainer != "ultralytics"):
        recipe = "--recipe", request.recipe, *_options(request.changes, request.image_size)
        train = command("train", *request.data, *recipe, *request.tiles, "--out", unused_name("tiled"))
        return NextStep("Train on these tiles:", train)
    return convert_to_tiles(request.data, request.tiles, audit.trainer, oriented=audit.recipe.oriented)


def _ultralytics_steps(audit: Audit, remedy: Remedy, request: AuditRequest) -> Iterator[NextStep]:
    source = Path(request.recipe)
    is_trained = source.is_dir() or source.suffix.lower() == ".pt"
    if is_trained and any(audit.dataset.image_paths):
        trial = _fit(request, "--trial", "--out", unused_name("better", ".pt"))
        yield NextStep("Fine-tune the model as it is and with other geometries, and keep the best:", trial)

    if remedy.image_size:
        options = _options(request.changes, size_option(remedy.image_size))
        stem = "larger"
    elif any("finer" in change.lower() for change in request.changes):
        return  # One command adds only one level.
    else:
        options = _options([*request.changes, *remedy.changes], request.image_size)
        stem = level_name(remedy.recipe.generator.strides[0]).lower()
    out = unused_name(stem, ".pt" if is_trained else ".yaml")
    what = "a checkpoint that keeps the trained weights" if is_trained else "a model YAML"
    export = command("export", request.recipe, *options, "--to", "ultralytics", "--out", out)
    yield NextStep(f"Write {what}, with {remedy_name(remedy, audit)}:", export)


def _fit(request: AuditRequest, *words: str) -> str:
    options = _options(request.changes, request.image_size)
    return command("fit", *request.data, "--recipe", request.recipe, *options, *request.tiles, *words)


def _options(changes: Iterable[str], image_size: str | None) -> list[str]:
    return [*(word for change in changes for word in ("--set", change)), *flags({"image_size": image_size})]
