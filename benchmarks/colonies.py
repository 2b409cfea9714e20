"""What anchors are worth in AP: RetinaNet on tiny bacterial colonies, with equal budgets and three seeds.

    python benchmarks/colonies.py PATH/TO/COLONY RESULTS

The nine classes are merged into one. Anchors are chosen on the training split; coverage and AP are measured
on the test split. Start it several times to share the runs between processes.
"""

import dataclasses

import trials
from baselines import kmeans_recipe

import anchorkit as ak

# An image holds up to 228 colonies, so COCO's cap of 100 detections is raised.
SETTINGS = {
    "epochs": 10,
    "batch_size": 8,
    "width": 64,
    "flip": "both",
    "validate_every": 10,
    "max_detections": 300,
}
DEFAULT = ak.preset("retinanet", num_classes=1, image_size=160)


def rescaled(training, _):
    """Return the default sizes divided by the power of two that covers most boxes."""
    sizes = DEFAULT.generator.sizes_by_level
    candidates = [
        DEFAULT.replace(sizes=[[size / 2**power for size in level] for level in sizes]) for power in range(5)
    ]
    return max(candidates, key=lambda recipe: ak.audit(training, recipe, advice=False).covered)


ARMS = {
    "Default": lambda *_: DEFAULT,
    "Fitted": lambda training, seed: trials.fitted(training, DEFAULT, seed),
    "K-means, every level": lambda training, seed: kmeans_recipe(
        training, DEFAULT, every_level=True, seed=seed
    ),
    "K-means, over levels": lambda training, seed: kmeans_recipe(training, DEFAULT, seed=seed),
    "Default, rescaled": rescaled,
    "Default, ATSS": lambda *_: DEFAULT.replace(assigner=ak.ATSSAssigner()),
    "Default, Wasserstein": lambda *_: DEFAULT.replace(assigner=ak.WassersteinAssigner()),
}


def main():
    arguments = trials.parse_arguments(__doc__, seeds=3)
    dataset = ak.read_dataset(arguments.data)
    dataset = dataclasses.replace(
        dataset, labels=dataset.labels * 0, class_names=("colony",), category_ids=(0,)
    )
    queue = [
        trials.Trial(arm, seed, make, SETTINGS)
        for seed in range(arguments.seeds)
        for arm, make in ARMS.items()
    ]
    finished = trials.work_through(queue, dataset, arguments)

    header = [
        "Anchors",
        "Covered",
        "Missed",
        "Positives per box",
        "AP",
        "AP50",
        "AP by seed",
        "Validation AP",
        "Seconds",
    ]
    rows = [
        [
            arm,
            *(f"{trials.mean(results, key):.1%}" for key in ("covered", "missed")),
            f"{trials.mean(results, 'positives_per_box'):.1f}",
            *(trials.spread(results, key) for key in ("AP", "AP50")),
            ", ".join(trials.spread([one], "AP") for one in results),
            trials.spread(results, "validation_AP"),
            trials.times(results),
        ]
        for arm, results in finished.items()
    ]
    trials.print_table(header, rows)
    print("\nAP is in per cent; ± is the standard deviation over seeds.")


if __name__ == "__main__":
    main()
