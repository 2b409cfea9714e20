"""anchorkit convert"""

import warnings
from collections import Counter
from pathlib import Path
from typing import Literal

from anchorkit.cli.console import progress_bar
from anchorkit.cli.options import AS_FOUND, Data, DataOptions
from anchorkit.outputs import check_new_folder, new_folder
from anchorkit.text import counted, printable

_SKIPPED_FILE, _SKIPPED_LISTED = "skipped.log", 10


def convert(
    data: Data, /, *, to: Literal["coco", "yolo"], out: Path, reading: DataOptions = AS_FOUND
) -> None:
    """Write a dataset as COCO or YOLO, with its images, and list what was skipped.

    Args:
        to: The format to write.
        out: A new or empty folder.
    """
    from anchorkit.data.screen import Reason
    from anchorkit.data.write import write_coco, write_yolo

    check_new_folder(out)
    with progress_bar() as progress:
        progress("Reading", 0, 0)
        dataset = reading.read(data)
        # COCO has crowd regions, and YOLO has nothing of the kind.
        skipped = [record for record in dataset.skipped if to == "yolo" or record.reason != Reason.CROWD]
        lines = [printable(f"{record.location}: {record.reason}: {record.detail}") for record in skipped]
        progress("Writing", 0, 0)
        with new_folder(out) as folder:
            notes = (write_coco if to == "coco" else write_yolo)(dataset, folder)
            if lines:
                (folder / _SKIPPED_FILE).write_text("\n".join([*lines, ""]), encoding="utf-8")
    for note in notes:
        warnings.warn(note, stacklevel=1)

    written = [counted(len(dataset), "image"), counted(len(dataset.boxes), "box")]
    if to == "coco" and len(dataset.crowd_boxes):
        written.append(counted(len(dataset.crowd_boxes), "crowd region"))
    print(printable(f"Wrote {', '.join(written)} to {out}"))
    if skipped:
        reasons = Counter(record.reason for record in skipped).most_common()
        summary = ", ".join(f"{reason} {count:,}" for reason, count in reasons)
        print(
            printable(f"Skipped {counted(len(skipped), 'record')} ({summary}), all in {out / _SKIPPED_FILE}:")
        )
        print(*(f"  {line}" for line in lines[:_SKIPPED_LISTED]), sep="\n")
