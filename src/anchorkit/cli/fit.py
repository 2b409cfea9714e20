"""The `fit` command."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Group, Parameter

from anchorkit.cli.console import say
from anchorkit.cli.options import (
    AS_FOUND,
    Data,
    DataOptions,
    Devices,
    ImageSize,
    Overlap,
    RecipeOption,
    Tile,
    check_outputs,
    parse_size,
    parse_tile,
)
from anchorkit.cli.train_settings import GivenOptions, with_settings
from anchorkit.errors import AnchorkitError
from anchorkit.outputs import write_output
from anchorkit.progress import terminal_progress
from anchorkit.report.steps import command, flags, tile_flags, unused_name
from anchorkit.text import option, printable

if TYPE_CHECKING:
    from anchorkit.analysis.fitting.fit import Fit
    from anchorkit.data import Dataset

TrainerChanges = Annotated[
    list[str] | None,
    Parameter(
        name="--set",
        json_list=False,
        help="NAME=VALUE: change the recipe, as in assigner=atss or finer_level=true. When an Ultralytics "
        "model is fine-tuned, it also takes that trainer's arguments, such as lr0=0.001. Repeat it for more.",
    ),
]


@Parameter(name="*", group=Group("The trial", sort_key=0))
@with_settings(
    *("epochs", "backbone", "pretrained", "width", "batch_size", "learning_rate", "precision", "flip"),
    "max_detections",
    epochs=10,
)
class TrialOptions(GivenOptions):
    """How --trial trains. An Ultralytics model keeps the arguments that it was trained with by default.

    Attributes:
        runs: The folder for the runs, from which the same command continues. [default: beside --out]
        minutes: The time limit. [default: 60]
        seeds: The most runs for each finalist. [default: 2]
    """

    runs: Path | None = None
    minutes: float | None = None
    seeds: int | None = None
    devices: Devices = None


_NO_TRIAL_OPTIONS = TrialOptions()


def fit(
    data: Data,
    /,
    *,
    out: Path,
    recipe: RecipeOption = "retinanet",
    image_size: ImageSize = None,
    tile: Tile = None,
    overlap: Overlap = None,
    changes: TrainerChanges = None,
    budget: float | None = None,
    trial: bool = False,
    report: Path | None = None,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    held_out: float | None = None,
    seed: int = 0,
    verbose: bool = False,
    training: TrialOptions = _NO_TRIAL_OPTIONS,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Fit anchors, levels and the input size to a dataset. With --trial, training makes the choice.

    Args:
        out: Write the recipe to this YAML file. After a trial of an Ultralytics model, a .pt file gets the
            winner's checkpoint.
        budget: Let the levels and the input size change, within this multiple of the recipe's compute. It is
            1 by default for anchor points and for a trial. In a trial of an Ultralytics model, the default
            is the cost of adding a finer level.
        trial: Train the candidates, and write the winner. An Ultralytics model is fine-tuned in Ultralytics'
            trainer.
        report: Write an HTML report to this file.
        anchors_per_cell: A new count for every level. By default the count stays the same.
        scale_jitter: Training scales images by 1 - this to 1 + this.
        held_out: The share of the images to measure on. By default the validation split, or a quarter.
        seed: The same seed gives the same anchors.
        verbose: Also print coverage by size and by class, and the anchors.
    """
    side = parse_tile(tile, overlap)
    given = training.given()
    if given and not trial:
        name = next(iter(given))
        flag = option(name, flag="--device" if name == "devices" else None)
        raise AnchorkitError(f"{flag} is for a trial. Add --trial, or leave it out.")
    runs = given.pop("runs", out.with_name(f"{out.stem}-trial"))
    earlier_winners = list(runs.glob("*/weights/best.pt"))
    check_outputs([out, report], [data, recipe], originals=earlier_winners)
    with terminal_progress() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        from anchorkit.tuning.fit import fit as run_fit
        from anchorkit.tuning.sources import GivenModel

        source = GivenModel.of(recipe, changes or (), parse_size(image_size))
        check_outputs([out, report], source.files, dataset, earlier_winners)
        wants_checkpoint = out.suffix.lower() == ".pt"
        if wants_checkpoint and not (trial and source.is_ultralytics):
            raise AnchorkitError(
                f"{out}: only a trial of an Ultralytics model writes a checkpoint. Give its .pt as --recipe "
                "and add --trial, or give a .yaml for the recipe."
            )
        try:
            result = run_fit(
                dataset,
                source,
                budget=budget,
                trial=trial and runs,
                tile=side,
                overlap=overlap,
                anchors_per_cell=anchors_per_cell,
                scale_jitter=scale_jitter,
                held_out=held_out,
                seed=seed,
                progress=progress,
                log=say,
                **given,
            )
        except KeyboardInterrupt:
            if trial:
                say("The same command continues the trial.")
            raise
    if wants_checkpoint and result.checkpoint is None:
        raise AnchorkitError(
            f"The time limit stopped the trial before every arm had a result, so {out} was not written. The "
            "same command continues it, and a higher --minutes gives it longer."
        )

    network = source.name if source.model_yaml else None
    deliver(result, data.absolute().name, out, report, verbose=verbose, network=network)
    if result.trial:
        say(f"The trial's runs are in {runs}.")
    tiles = tile_flags(result.after.tiling)
    if tiles:
        say(f"{out} does not hold its tiles, so give {' '.join(tiles)} wherever you use it.")
    if result.checkpoint:
        model = out if wants_checkpoint else result.checkpoint
        print(
            printable(" ".join(["Next:", eval_command(model, source.name, data, dataset, reading), *tiles]))
        )
    elif source.is_ultralytics and not trial:
        options = flags({**vars(reading), "recipe": recipe, "image_size": image_size, "budget": budget})
        next_command = command(
            "fit", data, *options, *tiles, "--trial", "--out", unused_name("better", ".pt")
        )
        print(printable(f"Next, to let fine-tuning choose: {next_command}"))


def deliver(
    result: "Fit",
    source: str,
    out: Path,
    report: Path | None,
    *,
    verbose: bool = False,
    network: str | None = None,
) -> None:
    """Write a fit's files, print it, and say how to export it.

    Args:
        network: the Ultralytics model or model YAML that the recipe came from, if any.
    """
    from anchorkit.recipes.file import save_recipe
    from anchorkit.report.blocks import print_blocks
    from anchorkit.report.fit.terminal import fit_blocks

    if result.checkpoint and out.suffix.lower() == ".pt":
        write_output(out, result.checkpoint.read_bytes(), inputs=[result.checkpoint])
    else:
        save_recipe(result.recipe, out)
    if report:
        from anchorkit.report.fit.page import fit_page

        write_output(report, fit_page(result, source))
    print_blocks(fit_blocks(result, source, verbose=verbose))
    print(flush=True)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    say(f"Wrote {out} and {report}" if report else f"Wrote {out}")
    if not result.checkpoint and (export := _export_command(result, out, network)):
        say(f"For the config: {export}")


def _export_command(result: "Fit", out: Path, network: str | None) -> str | None:
    """Return the command that prints the recipe as its framework's config, if that would work."""
    from anchorkit.interop.configs.export import export_config, export_target

    target = export_target(result.recipe)
    if target is None:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            export_config(result.recipe, target, model=network)
    except AnchorkitError:
        return None
    return command("export", out, *flags({"to": target, "model": network}))


def eval_command(model: Path, start: str, data: Path, dataset: "Dataset", reading: DataOptions) -> str:
    """Return the command that compares a fine-tuned model with the one that it started from."""
    images = [str(data), *flags(vars(reading))]
    splits = set(dataset.image_splits)
    if len(splits) < 2 or splits.isdisjoint({"val", "test"}):
        # Only the runs' own copy of the dataset knows which images were held out.
        from anchorkit.interop.ultralytics.checkpoint import load_checkpoint

        images = [load_checkpoint(model).train_args["data"]]
    return command("eval", model, *images, "--against", start)
