"""Each family's AP on BCCD's test split, with a pretrained ResNet-18; and RetinaNet's with fitted anchors.

    python benchmarks/bccd.py PATH/TO/BCCD RESULTS

The two RetinaNets, which are compared, run with every seed, and the others with the first. The settings were
chosen on the validation split. Start it several times to share the runs between processes.
"""

import dataclasses

import trials

import anchorkit as ak

SETTINGS = {"batch_size": 4, "width": 64, "flip": "both", "validate_every": 8}
EPOCHS = {"YOLOv3": 16, "YOLOv4": 16, "YOLOv5": 22, "YOLO26": 16}  # and 10 for the others
SHORT_SIDE, YOLO_SIZE = 240, (256, 320)  # both halve the 480 × 640 images


def retinanet(*_):
    # At half size a platelet is smaller than every anchor and gets 4 positives to a red cell's 37, and
    # validation AP50 stays at 0.76.
    return ak.preset("retinanet", image_size=320)


def faster_rcnn(*_):
    # RoIAlign is slow on a CPU, and an image holds 13 boxes, so the second stage gets fewer regions.
    recipe = ak.preset("faster-rcnn", image_size=SHORT_SIDE, max_detections=300, training_max_proposals=300)
    return recipe.replace(box_head=dataclasses.replace(recipe.box_head, sampler=ak.BalancedSampler(64, 0.5)))


ARMS = {
    "Faster R-CNN": faster_rcnn,
    "RetinaNet": retinanet,
    "RetinaNet, fitted anchors": lambda training, seed: trials.fitted(training, retinanet(), seed),
    "SSD": lambda *_: ak.preset("ssd300"),
    "YOLOv3": lambda *_: ak.preset("yolov3", image_size=YOLO_SIZE),
    "YOLOv4": lambda *_: ak.preset("yolov4", image_size=YOLO_SIZE),
    "YOLOv5": lambda *_: ak.preset("yolov5", image_size=YOLO_SIZE),
    "FCOS": lambda *_: ak.preset("fcos", image_size=SHORT_SIDE),
    "YOLOX": lambda *_: ak.preset("yolox", image_size=YOLO_SIZE),
    "YOLOv8": lambda *_: ak.preset("yolov8", image_size=YOLO_SIZE),
    "YOLO26": lambda *_: ak.preset("yolo26", image_size=YOLO_SIZE),
}


def main():
    arguments = trials.parse_arguments(__doc__, seeds=3)
    dataset = ak.read_dataset(arguments.data)
    queue = [
        trials.Trial(arm, seed, make, SETTINGS | {"epochs": EPOCHS.get(arm, 10)})
        for seed in range(arguments.seeds)
        for arm, make in ARMS.items()
        if seed == 0 or arm.startswith("RetinaNet")
    ]
    finished = trials.work_through(queue, dataset, arguments)

    header = [
        "Detector",
        "Covered",
        "AP",
        "AP50",
        "AP75",
        *(f"AP50 {name}" for name in dataset.class_names),
        "Epochs",
        "Seconds",
    ]
    rows = [
        [
            arm,
            f"{trials.mean(results, 'covered'):.1%}",
            *(trials.spread(results, key) for key in ("AP", "AP50", "AP75")),
            *(
                trials.spread([one["per_class"][name] for one in results], "AP50")
                for name in dataset.class_names
            ),
            str(results[0]["epochs"]),
            trials.times(results),
        ]
        for arm, results in finished.items()
    ]
    trials.print_table(header, rows)


if __name__ == "__main__":
    main()
