"""The command that acts on each finding, in the user's own trainer. Every command runs as printed."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from anchorkit.analysis.evaluation.findings import Finding, Problem, Remedy
from anchorkit.analysis.evaluation.request import EvaluationRequest
from anchorkit.analysis.evaluation.split_detections import Setting
from anchorkit.report.steps import NextStep, command, convert_to_tiles, flags, unused_name

if TYPE_CHECKING:
    from anchorkit.analysis.evaluation.evaluation import Evaluation

_ULTRALYTICS_NAMES = {
    "max_detections": "max_det",
    "nms_threshold": "iou",
    "image_size": "imgsz",
    "score_threshold": "conf",
}
_FINE_TUNED_BY_TRAIN = "anchorkit", "yolov5", "darknet"


def findings_with_commands(evaluation: "Evaluation") -> list[Finding]:
    """Give each problem its best command. A command that trains or fits is not repeated for another cause."""
    request = evaluation.request
    problems = evaluation.diagnosis.problems
    findings = {}
    used: set[NextStep] = set()
    # The problems of geometry choose first, the larger one before the other.
    for problem in sorted(problems, key=lambda problem: problem.kind not in ("anchors", "tiny")):
        if problem.setting:
            step = _change_setting(problem.setting, evaluation)
            measured = problem.at_stake
        else:
            steps = (
                step
                for remedy in problem.remedies
                for step in _steps(remedy, evaluation)
                if step not in used or remedy == "check-labels" or problem.kind == "anchors"
            )
            step = next(steps, _inspect(request))
            measured = None
        text = problem.text if step in used else f"{problem.text} {step.purpose}".strip()
        used.add(step)
        findings[problem.kind] = Finding(problem.kind, problem.at_stake, text, step.command, measured)
    return [findings[problem.kind] for problem in problems]


def findings_to_show(evaluation: "Evaluation") -> Iterator[Finding]:
    """Yield the findings with each command shown once, and as a Python call if a shell could not run it."""
    shown = set()
    for finding, problem in zip(evaluation.findings, evaluation.diagnosis.problems, strict=True):
        if not evaluation.request.has_paths:
            finding = finding._replace(text=problem.text, command=_python_call(problem, evaluation.request))
        if finding.command and finding.command in shown:
            yield finding._replace(text=f"{problem.text} A command above covers this too.", command="")
        else:
            yield finding
        shown.add(finding.command)


def closing_step(evaluation: "Evaluation") -> NextStep | None:
    """Return the trial that an Ultralytics user can run next, unless a finding has it already."""
    request = evaluation.request
    if request.trainer != "ultralytics" or not (request.has_training_images and request.has_paths):
        return None
    trial = _trial(request).command
    if any(finding.command == trial for finding in evaluation.findings):
        return None
    return NextStep("To look for a better checkpoint by training, run a trial:", trial)


def _python_call(problem: Problem, request: EvaluationRequest) -> str:
    if problem.setting is None:
        return (
            "" if "report" in request.outputs else f'evaluation.save_report("{unused_name("eval", ".html")}")'
        )
    settings = {**request.settings, problem.setting.name: problem.setting.value}
    keywords = ", ".join(f"{name}={value!r}" for name, value in settings.items() if value is not None)
    return f"ak.evaluate({'results' if request.is_results else 'model'}, data, {keywords})"


def _change_setting(setting: Setting, evaluation: "Evaluation") -> NextStep:
    request = evaluation.request
    sentences = []
    if request.trainer == "ultralytics" and setting.name == "nms_threshold" and _has_angles(evaluation):
        sentences.append("Ultralytics' iou is a ProbIoU for oriented boxes, so it needs another value.")
    elif request.trainer == "ultralytics" and setting.name != "tile":
        value = list(setting.value) if isinstance(setting.value, tuple) else setting.value
        sentences.append(f"In Ultralytics, pass {_ULTRALYTICS_NAMES[setting.name]}={value}.")
    if evaluation.split == "test" and evaluation.scores.source.sweep:
        sentences.append("This gain is optimistic, since the value was chosen on the test split.")
    return NextStep(" ".join(sentences), _evaluate_again(request, {setting.name: setting.value}))


def _has_angles(evaluation: "Evaluation") -> bool:
    """Tell whether the model is oriented, even if the labels are not."""
    recipe = evaluation.scores.source.recipe
    return recipe is not None and recipe.oriented


def _steps(remedy: Remedy, evaluation: "Evaluation") -> Iterator[NextStep]:
    """Yield the commands that apply a remedy for this user, the best first."""
    request = evaluation.request
    can_train = request.has_training_images
    if remedy == "check-labels" and "suspects" not in request.outputs:
        suspects = _evaluate_again(request, {"suspects": unused_name("suspects", ".csv")})
        yield NextStep("This ranks the likely label errors:", suspects)
    elif remedy == "train-on-tiles" and can_train:
        yield _train_on_tiles(evaluation)
    elif request.trainer == "ultralytics" and remedy == "train-rotated":
        yield from _ultralytics_steps(remedy, evaluation)
    elif request.trainer == "ultralytics" and remedy in ("change-geometry", "train-more"):
        if can_train:
            yield _trial(request)
        yield from _ultralytics_steps(remedy, evaluation)
    elif remedy == "refit-anchors" and can_train:
        yield NextStep("This fits the anchors to your data:", _fit(request))
    elif remedy == "change-geometry" and can_train:
        yield NextStep(
            "This looks for a better geometry within twice the compute:", _fit(request, "--budget", 2)
        )
    elif remedy == "train-more" and can_train and request.trainer in _FINE_TUNED_BY_TRAIN:
        words = "--weights", _source(request), *flags(request.model_options), "--out", unused_name("longer")
        yield NextStep("This fine-tunes the model:", command("train", *_data(request), *words))


def _train_on_tiles(evaluation: "Evaluation") -> NextStep:
    request = evaluation.request
    if request.trainer == "anchorkit":
        words = "--weights", _source(request), "--tile", "auto", "--out", unused_name("tiled")
        return NextStep("This fine-tunes the model on tiles:", command("train", *_data(request), *words))
    tiles = ["--tile", "auto", *_audited_recipe(request)]
    audit = evaluation.scores.audit  # A results file has no trainer, but its recipe may name one.
    trainer = audit.trainer if audit else request.trainer
    return convert_to_tiles(_data(request), tiles, trainer, oriented=evaluation.scores.oriented)


def _ultralytics_steps(remedy: Remedy, evaluation: "Evaluation") -> Iterator[NextStep]:
    request = evaluation.request
    checkpoint = _source(request)
    if remedy == "change-geometry":
        recipe = evaluation.scores.source.recipe
        if recipe and min(recipe.generator.strides) == 8:
            words = ["--set", "finer_level=true", *_image_size(request), "--to", "ultralytics"]
            words += ["--out", unused_name("p2", ".pt")]
            yield NextStep("This adds a P2 level to the checkpoint:", command("export", checkpoint, *words))
    elif request.has_training_images and _is_ultralytics_data(request) and not evaluation.tiles:
        arguments = _earlier_arguments(request)
        if size := request.settings.get("image_size"):
            arguments["imgsz"] = np.max(size)
        purpose = "This fine-tunes the model in Ultralytics"
        if remedy == "train-rotated":  # Ultralytics rotates no image by default.
            arguments.setdefault("degrees", 180)
            purpose += ", with random rotation"
        words = [f"{name}={value}" for name, value in arguments.items() if value != []]
        train = command("yolo", "train", f"model={checkpoint}", f"data={request.data}", *words)
        yield NextStep(f"{purpose}:", train)


def _earlier_arguments(request: EvaluationRequest) -> dict[str, Any]:
    """Return the training arguments of an Ultralytics checkpoint, which `yolo train` would reset."""
    from anchorkit.interop.ultralytics.arguments import ignored_classes, reusable_arguments
    from anchorkit.interop.ultralytics.checkpoint import find_checkpoint, load_checkpoint

    if request.source is None or (file := find_checkpoint(request.source)) is None:
        return {}
    checkpoint = load_checkpoint(file)
    return reusable_arguments(checkpoint) | {"ignore": ignored_classes(checkpoint.model.yaml)}


def _trial(request: EvaluationRequest) -> NextStep:
    words = ["--recipe", _source(request), *_image_size(request), *_tiles(request)]
    words += ["--trial", "--out", unused_name("better", ".pt")]
    purpose = "This fine-tunes the model as it is and with other geometries, and keeps the best:"
    return NextStep(purpose, command("fit", *_data(request), *words))


def _fit(request: EvaluationRequest, *words: object) -> str:
    out = unused_name("fitted", ".yaml")
    return command("fit", *_data(request), *_audited_recipe(request), *_tiles(request), *words, "--out", out)


def _image_size(request: EvaluationRequest) -> list[str]:
    return flags({"image_size": request.settings.get("image_size")})


def _tiles(request: EvaluationRequest) -> list[str]:
    return flags({name: request.settings.get(name) for name in ("tile", "overlap")})


def _audited_recipe(request: EvaluationRequest) -> list[str]:
    if request.recipe:
        recipe = _recipe(request)
        if request.is_results:
            recipe += _image_size(request)
    else:
        own = request.model_options.get("config") or request.source
        recipe = ["--recipe", "RECIPE" if request.is_results or not own else own]
    return recipe


def _inspect(request: EvaluationRequest) -> NextStep:
    """Return a command that shows the errors one by one, unless this evaluation has written such files."""
    if "report" not in request.outputs:
        return NextStep(
            "The report shows examples:", _evaluate_again(request, {"report": unused_name("eval", ".html")})
        )
    if "boxes" not in request.outputs:
        return NextStep(
            "This lists every box:", _evaluate_again(request, {"boxes": unused_name("boxes", ".csv")})
        )
    return NextStep("The report shows examples.", "")


def _evaluate_again(request: EvaluationRequest, changes: Mapping[str, Any]) -> str:
    options = flags({**request.model_options, "against": request.against, **request.settings, **changes})
    recipe = _recipe(request) if request.recipe else []
    return command("eval", _source(request), *_data(request), *recipe, *options)


def _is_ultralytics_data(request: EvaluationRequest) -> bool:
    is_yaml = Path(request.data or "").suffix in (".yaml", ".yml")
    return is_yaml and not flags(request.data_options)


def _source(request: EvaluationRequest) -> str:
    return request.source or ("RESULTS" if request.is_results else "MODEL")


def _data(request: EvaluationRequest) -> list[str]:
    return [request.data or "DATA", *flags(request.data_options)]


def _recipe(request: EvaluationRequest) -> list[str]:
    changes = (word for change in request.recipe_changes for word in ("--set", change))
    return ["--recipe", str(request.recipe), *changes]
