"""What a fitted geometry is worth in AP: RetinaNet on four datasets, with the same trainer for every arm.

    python benchmarks/geometry.py PATH/TO/DATASETS RESULTS [--test]

The folder holds colony, textlines, aquarium and bccd/BCCD. Geometry is chosen on the training and validation
splits. The table gives validation AP, and with --test that of the test splits. Start it several times to
share the runs between processes; what has finished is not repeated.
"""

import argparse
import dataclasses
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import trials

import anchorkit as ak
from anchorkit.tuning.budget import geometry_name
from anchorkit.tuning.compute import DetectorNetwork

# An image holds up to 228 colonies, so COCO's cap of 100 detections is raised.
COMMON = {"width": 64, "max_detections": 300}
DATASETS = {  # folder, short side, settings
    "Colonies": ("colony", 160, {"epochs": 10, "flip": "both"}),
    "Text lines": ("textlines", 224, {"epochs": 8}),
    "Aquarium": ("aquarium", 192, {"epochs": 8}),
    "BCCD": ("bccd/BCCD", 320, {"epochs": 10, "flip": "both", "batch_size": 4}),
    # One small object in an image, or none: training is least stable here.
    "Platelets": ("bccd/BCCD", 160, {"epochs": 12, "max_detections": 100}),
}
ARMS = "Default, AdamW", "Default", "Fit", "Trial"


def as_one_class(dataset, names, name):
    """Return the dataset with only the boxes of these classes, merged."""
    kept = dataset.with_boxes(np.isin(np.array(dataset.class_names)[dataset.labels], names))
    return dataclasses.replace(
        kept, labels=np.zeros_like(kept.labels), class_names=(name,), category_ids=(0,)
    )


class Study:
    """One dataset's runs. Arms with equal recipes share theirs, and the trial's winner keeps its own."""

    def __init__(self, name, options):
        folder, size, settings = DATASETS[name]
        self.name = name
        self.results = options.results / name.lower().replace(" ", "")
        self.settings = COMMON | settings | {"precision": options.precision}
        self.dataset = ak.read_dataset(options.data / folder)
        self.arms = [arm for arm in options.arms if name != "Platelets" or arm.startswith("Default")]
        if name == "Colonies":
            self.dataset = as_one_class(self.dataset, self.dataset.class_names, "colony")
        if name == "Platelets":
            self.dataset = as_one_class(self.dataset, ["Platelets"], "platelet")
        self.default = ak.preset("retinanet", num_classes=len(self.dataset.class_names), image_size=size)
        if name == "Platelets":
            sizes = self.default.generator.sizes_by_level
            self.default = self.default.replace(sizes=[[size / 2 for size in level] for level in sizes])
        self.results.mkdir(parents=True, exist_ok=True)

    def log(self, line):
        print(f"{self.name}: {line}", file=sys.stderr, flush=True)

    def run(self, seeds):
        for arm in reversed(self.arms):  # The trial comes first, since the others reuse its runs.
            if not arm.startswith("Default"):
                self.choose(arm)
            for seed in range(seeds):
                self.train(arm, seed)

    def choose(self, arm):
        """Write the arm's recipe, unless it is there or another process is choosing it."""
        file = self.results / f"{arm.lower()}.yaml"
        with trials.claimed(file) as is_mine:
            if is_mine and not file.exists():
                trial = {"budget": 1, "trial": self.results, "minutes": 600, "log": self.log, **self.settings}
                options = trial if arm == "Trial" else {"scale_jitter": 0.2}
                fit = ak.fit(self.dataset, self.default, **options)
                self.log(fit.summary)
                ak.save_recipe(fit.recipe, file)

    def plan(self, arm, seed):
        """Return the run's recipe and its folder; or None, if the recipe is yet to be chosen."""
        if arm.startswith("Default"):
            return (
                self.default,
                self.results / f"{'as-given' if arm == 'Default' else 'adamw'}-seed{seed}",
            )
        if not (file := self.results / f"{arm.lower()}.yaml").exists():
            return None
        recipe = ak.load_recipe(file)
        same = (run for run in self.results.glob("*-seed0") if self._trained(run) == recipe)
        stem = next((run.name.removesuffix("-seed0") for run in same if "adamw" not in run.name), arm.lower())
        return recipe, self.results / f"{stem}-seed{seed}"

    def train(self, arm, seed):
        if planned := self.plan(arm, seed):
            recipe, folder = planned
            settings = self.settings | ({"optimizer": "adamw", "clip_gradients": 0} if "AdamW" in arm else {})
            settings |= {"seed": seed, "validate_every": settings["epochs"]}
            with trials.claimed(folder) as is_mine:
                if is_mine and not (folder / "weights.safetensors").exists():
                    last = ak.train(self.dataset, recipe, out=folder, resume=True, **settings)[-1]
                    self.log(f"{arm}, seed {seed}: AP {100 * last['AP']:.1f}, {last['seconds']:.0f} s")

    def row(self, arm, seeds, split):
        planned = filter(None, (self.plan(arm, seed) for seed in range(seeds)))
        finished = [(recipe, run) for recipe, run in planned if (run / "weights.safetensors").exists()]
        if not finished:
            return None
        recipe = finished[0][0]
        results = [self._scores(run, split) for _, run in finished]
        audit = ak.audit(self.dataset.split(split), recipe, advice=False)
        geometry = geometry_name(recipe)
        if isinstance(recipe.resize, ak.Stretch):
            geometry += ", stretched"
        if isinstance(recipe.assigner, ak.ATSSAssigner):
            geometry += ", ATSS"
        cost, unit = (
            DetectorNetwork().multiply_adds(one, self.dataset.image_sizes) for one in (recipe, self.default)
        )
        return [
            *(self.name, arm, geometry),
            f"{cost / unit:.2f}",
            f"{audit.covered / audit.boxes:.0%}",
            *(trials.spread(results, key) for key in ("AP", "AP50")),
            ", ".join(trials.spread([one], "AP") for one in results),
        ]

    def _scores(self, run, split):
        if not (file := run / f"{split}.json").exists():
            file.write_text(json.dumps(ak.load_run(run).evaluate(self.dataset, split=split)))
        return json.loads(file.read_text())

    @staticmethod
    def _trained(run):
        return ak.load_recipe(run / "recipe.yaml") if (run / "recipe.yaml").exists() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path, help="where the runs are kept")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--precision", default="bfloat16", help="use float32 on a CPU without bfloat16")
    parser.add_argument("--table", action="store_true", help="print what has finished, and train nothing")
    parser.add_argument("--test", action="store_true", help="give the AP of the test splits")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "These anchors suit the data badly")  # The table says how badly.

    studies = [Study(name, options) for name in options.datasets]
    if not options.table:
        for study in studies:
            study.run(options.seeds)
    split = "test" if options.test else "val"
    rows = [study.row(arm, options.seeds, split) for study in studies for arm in study.arms]
    header = ["Data", "Arm", "Geometry", "Compute", "Covered", "AP", "AP50", "AP by seed"]
    trials.print_table(header, filter(None, rows))


if __name__ == "__main__":
    main()
