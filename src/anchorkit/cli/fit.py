"""anchorkit fit"""

import shlex
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Group, Parameter

from anchorkit.cli.console import progress_bar, say
from anchorkit.cli.options import (
    AS_FOUND,
    Changes,
    Data,
    DataOptions,
    Devices,
    ImageSize,
    OnByDefault,
    RecipeOption,
    check_outputs,
    open_recipe,
)
from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.settings import Flip, Precision

if TYPE_CHECKING:
    from anchorkit.analysis.fitting.fit import Fit


@Parameter(name="*", group=Group("The trial", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class TrialOptions:
    """How --trial trains.

    Attributes:
        runs: The folder for the runs, from which the same command continues. [default: beside --out]
        minutes: The time limit. [default: 60]
        seeds: The most runs for each finalist. [default: 2]
        epochs: Of each run that is not dropped. [default: 10]
        backbone: The name of a timm model. [default: resnet18]
        pretrained: Download the backbone's weights. [default: on]
        width: The channels of the neck and the heads. [default: 128]
        batch_size: Images in a step. [default: 8]
        learning_rate: AdamW's, at its peak. [default: as in train]
        precision: auto is mixed on a GPU and float32 on a CPU. [default: auto]
        flip: Which ways images are mirrored. [default: horizontal]
        max_detections: The most that an image gives when AP is measured. [default: 100]
    """

    runs: Path | None = None
    minutes: float | None = None
    seeds: int | None = None
    devices: Devices = None
    epochs: int | None = None
    backbone: str | None = None
    pretrained: OnByDefault = None
    width: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    precision: Precision | None = None
    flip: Flip | None = None
    max_detections: int | None = None


def fit(
    data: Data,
    /,
    *,
    out: Path,
    recipe: RecipeOption = "retinanet",
    image_size: ImageSize = None,
    changes: Changes = None,
    budget: float | None = None,
    trial: bool = False,
    report: Path | None = None,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    held_out: float | None = None,
    seed: int = 0,
    training: TrialOptions = TrialOptions(),
    reading: DataOptions = AS_FOUND,
) -> None:
    """Fit anchors to a dataset, on the recipe's real grid. With a budget, choose levels and a size too.

    Args:
        out: Write the recipe to this YAML file.
        budget: Let the levels and the input size move, within this many times the recipe's compute. It is 1
            by default for a recipe of points, and with --trial.
        trial: Train the candidates, and write the winner.
        report: Write an HTML report to this file.
        anchors_per_cell: A new count for every level. By default the count stays.
        scale_jitter: Training scales images by 1 - this to 1 + this.
        held_out: The share of the images to score on. By default the validation split, or a quarter.
        seed: The same seed gives the same anchors.
    """
    check_outputs([out, report], [data, recipe])
    given = {name: value for name, value in asdict(training).items() if value is not None}
    if given and not trial:
        option = next(iter(given)).replace("_", "-").replace("devices", "device")
        raise AnchorkitError(f"--{option} is for a trial. Add --trial, or leave it out.")
    runs = given.pop("runs", out.with_name(f"{out.stem}-trial"))
    with progress_bar() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        check_outputs([out, report], [], dataset)
        from anchorkit.tuning.fit import fit as run_fit

        result = run_fit(
            dataset,
            open_recipe(recipe, image_size, changes),
            budget=budget,
            trial=trial and runs,
            anchors_per_cell=anchors_per_cell,
            scale_jitter=scale_jitter,
            held_out=held_out,
            seed=seed,
            progress=progress,
            log=say,
            **given,
        )
    deliver(result, data.absolute().name, out, report)


def deliver(result: "Fit", source: str, out: Path, report: Path | None) -> None:
    """Write a fit's files, print it, and say what comes next."""
    from anchorkit.interop.configs.export import export_target
    from anchorkit.recipes.file import save_recipe
    from anchorkit.report.blocks import print_blocks
    from anchorkit.report.fit.terminal import fit_blocks

    save_recipe(result.recipe, out)
    if report:
        from anchorkit.report.fit.page import fit_page

        write_atomically(report, fit_page(result, source))
    print_blocks(fit_blocks(result, source))
    print(flush=True)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    say(f"Wrote {out} and {report}" if report else f"Wrote {out}")
    # Only mmdetection has ATSS, and the export refuses to drop an assigner.
    if (target := export_target(result.recipe)) and result.recipe.rule.test == result.before.recipe.rule.test:
        say(f"For the config: anchorkit export {shlex.quote(str(out))} --to {target}")
