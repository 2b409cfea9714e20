"""anchorkit convert"""

import re
import shlex
import warnings
from collections import Counter
from pathlib import Path
from typing import Literal

from anchorkit.cli.options import AS_FOUND, Data, DataOptions
from anchorkit.errors import AnchorkitError
from anchorkit.outputs import check_new_folder, new_folder
from anchorkit.progress import terminal_progress
from anchorkit.text import counted, printable

_SKIPPED_FILE = "skipped.log"
_SKIPPED_SHOWN = 10


def convert(
    data: Data,
    /,
    *,
    to: Literal["coco", "yolo"],
    out: Path,
    ignore_class: str | None = None,
    reading: DataOptions = AS_FOUND,
) -> None:
    """Write a dataset as COCO or YOLO, with its images, and list the records that were skipped.

    Args:
        to: The format to write.
        out: A new or empty folder.
        ignore_class: With --to yolo, write the ignore regions as boxes of one more class of this name, for
            `anchorkit yolo train ... ignore=NAME`.
    """
    from anchorkit.data.screen import Reason
    from anchorkit.data.write import write_coco, write_yolo

    if ignore_class is not None and to != "yolo":
        raise AnchorkitError("COCO has ignore regions of its own, so leave --ignore-class out.")
    check_new_folder(out)
    with terminal_progress() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        trainers_get_regions = to == "coco" or ignore_class is not None
        skipped = [
            one for one in dataset.skipped if not (one.reason == Reason.CROWD and trainers_get_regions)
        ]
        lines = [printable(f"{record.location}: {record.reason}: {record.detail}") for record in skipped]
        progress("Writing", 0, 0)
        with new_folder(out) as folder:
            if to == "coco":
                findings = write_coco(dataset, folder)
            else:
                findings = write_yolo(dataset, folder, ignore_class=ignore_class)
            if lines:
                (folder / _SKIPPED_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")
    for finding in findings:
        warnings.warn(finding, stacklevel=1)

    regions = len(dataset.crowd_boxes)
    written = [counted(len(dataset), "image"), counted(len(dataset.boxes), "box")]
    if regions and trainers_get_regions:
        written.append(counted(regions, "ignore region"))
    print(printable(f"Wrote {', '.join(written)} to {out}"))
    if ignore_class is not None:
        print("Train with this command. Other trainers would learn to detect the regions as objects.")
        print(f"  {printable(_training_command(out, ignore_class))}")
    elif regions and to == "yolo":
        print(
            f"YOLO trainers will take its {counted(regions, 'ignore region')} for background. To prevent "
            "that, convert into a new folder with --ignore-class ignored-region."
        )
    if skipped:
        reasons = Counter(record.reason for record in skipped).most_common()
        summary = ", ".join(f"{reason} {count:,}" for reason, count in reasons)
        log = out / _SKIPPED_FILE
        print(printable(f"Skipped {counted(len(skipped), 'record')} ({summary}), all listed in {log}:"))
        print(*(f"  {line}" for line in lines[:_SKIPPED_SHOWN]), sep="\n")


def _training_command(folder: Path, ignore_class: str) -> str:
    arguments = ["model=yolo11n.pt", f"data={folder / 'data.yaml'}"]
    # Another name might be parsed as a list or a number. The trainer also finds it in data.yaml.
    if re.fullmatch(r"[^\W\d][\w -]*", ignore_class):
        arguments.append(f"ignore={ignore_class}")
    return shlex.join(["anchorkit", "yolo", "train", *arguments])
