"""The public surface: names, signatures, flags and JSON keys. A released line of the record never changes.

To add to it, run `python tests/test_surface.py`, and check that the diff only adds lines.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

import anchorkit as ak
from anchorkit.analysis.fitting.comparison import Arm, Comparison
from anchorkit.analysis.selfcheck import Checkup, Verdict
from anchorkit.cli import _COMMANDS, _app
from anchorkit.interop import yolov5

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests" / "fixtures" / "surface.txt"
# Reached through results, or documented as keywords, rather than exported.
RESULTS = {
    "geometry.grid": "Level",
    "geometry.resize": "Placement",
    "losses.criterion": "Positives",
    "assign.assignment": "Pairs",
    "assign.account": "Count",
    "recipes.box_head": "Regions",
    "analysis.audit.result": "Audit",
    "analysis.audit.advice": "Advice Remedy",
    "analysis.audit.tally": "Tally",
    "analysis.fitting.fit": "Fit",
    "analysis.fitting.candidates": "Candidate",
    "analysis.fitting.comparison": "Arm Comparison",
    "analysis.audit.ceiling": "Ceiling",
    "analysis.evaluation.evaluation": "Evaluation",
    "analysis.evaluation.findings": "Finding",
    "data.dataset": "Skipped",
    "settings": "Settings",
}
# A member is public only if the manual shows it, in code type or in an example.
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
MANUAL = re.sub(r"(?s)```console.*?```", "", MANUAL)  # A command's output shows no member.
DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]*`", MANUAL))))


def parameters(name, function):
    """Yield a line for each parameter, so that adding one changes no line."""
    for position, parameter in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        place = {parameter.KEYWORD_ONLY: "keyword", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, position)
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        if not parameter.name.startswith("_"):
            yield f"{name}({place}: {parameter.name}{default})"


def members(name, value, known):
    yield name
    if not inspect.isclass(value):
        yield from parameters(name, value)
        return
    if (
        inspect.isfunction(value.__init__)
        and name.split(".")[0] != "result"
        and not getattr(value, "_is_protocol", False)
    ):
        yield from parameters(name, value)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    ours = [
        member for base in value.__mro__ if base.__module__.startswith("anchorkit") for member in vars(base)
    ]
    for member in sorted({*fields, *ours} & known):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(method := getattr(value, member, None)) and callable(method):
                yield from parameters(f"{name}.{member}", method)


def keys(name, value):
    for key, inner in value.items():
        yield f"{name}.{key}"
        inner = inner[0] if isinstance(inner, list) and inner else inner
        if isinstance(inner, dict) and not key.startswith(("by_", "skipped", "per_class")):
            yield from keys(f"{name}.{key}", inner)


def surface(known):
    for name in ak.__all__:
        yield from members(f"ak.{name}", getattr(ak, name), known)
    for name in ("ComputeLoss", "non_max_suppression"):
        yield from members(f"yolov5.{name}", getattr(yolov5, name), known)
    for module, names in RESULTS.items():
        for name in names.split():
            kind = "keywords" if name == "Settings" else "result"
            yield from members(
                f"{kind}.{name}", getattr(importlib.import_module(f"anchorkit.{module}"), name), known
            )
    yield from (f"preset {name}" for name in ak.presets())
    app = _app()
    for command in _COMMANDS:
        for argument in app[command].assemble_argument_collection(default_parameter=app.default_parameter):
            yield from (f"anchorkit {command} {flag}" for flag in argument.names if argument.show)
    dataset = ak.Dataset.from_arrays([[[112, 112, 120, 120], [100, 100, 132, 132]]], (800, 800))
    yield from keys("audit-json", ak.audit(dataset).to_dict())
    results = [{"image_id": dataset.image_names[0], "category_id": 0, "bbox": [112, 112, 8, 8], "score": 1}]
    yield from keys("eval-json", ak.evaluate(results, dataset, recipe="retinanet", against=results).to_dict())
    arm = Arm("a", ak.preset("retinanet"), 1, 1, (0,), (0,), (0,), ())
    yield from keys("compare-json", Comparison((arm,), ()).to_dict())
    checkup = Checkup("cpu", "", "numba", None, {}, [Verdict("nms")], [Verdict("retinanet")])
    yield from keys("check-json", checkup.to_dict())


def _member(line):
    """Return the member that a line is about, or "" if it is about none."""
    found = re.match(r"(?:ak|result|keywords|yolov5)\.\w+\.(\w+)", line)
    return found[1] if found else ""


@pytest.mark.slow
def test_the_surface_is_as_recorded():
    recorded = set(RECORD.read_text(encoding="utf-8").splitlines())
    # A released member stays public, even if a later manual no longer shows it.
    released = set(re.findall(r"\.(\w+)$", "\n".join(recorded), re.MULTILINE))
    now = set(surface(DOCUMENTED | released))
    assert sorted(recorded - now) == [], "These were public, and must keep working."
    shown = [line for line in now - recorded if _member(line) in {"", *DOCUMENTED}]
    assert sorted(shown) == [], "These are new. Make them private, or record them."


def test_the_reference_page_lists_every_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")))
    assert sorted(set(ak.__all__) - listed) == []


if __name__ == "__main__":
    lines = sorted({*surface(DOCUMENTED), *RECORD.read_text(encoding="utf-8").splitlines()})
    RECORD.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
