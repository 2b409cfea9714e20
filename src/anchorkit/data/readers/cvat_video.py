"""The tracks in CVAT's XML, which become one image for each frame of each video."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree.ElementTree import Element

from anchorkit.data.builder import Builder
from anchorkit.data.layout import canonical_split, file_name, fold_case
from anchorkit.data.readers.source import Source, check_frame_count
from anchorkit.data.screen import Reason
from anchorkit.data.text import is_set

_WHOLE_NUMBER = re.compile(r"\s*[0-9]{1,9}\s*")


class TrackShape(NamedTuple):
    """Where a track is in one frame."""

    class_name: str
    element: Element
    origin: int


@dataclass(eq=False)
class Video:
    """The frames of one task."""

    path: Path
    """The XML file."""
    split: str
    size: tuple[str | None, str | None]
    folder_names: list[str]
    """What the folder of its frames may be called: after the task, the video's file or the subset."""
    declared: range = range(0)
    """The frames that the task says it has."""
    shapes: dict[int, list[TrackShape]] = field(default_factory=lambda: defaultdict(list))
    gaps: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of frames between which a track is visible, but has no shapes."""

    def frames(self) -> list[int]:
        """Return the frames that have a shape, and those that are known to be empty."""
        frames = set(self.shapes)
        gaps = sorted(self.gaps, reverse=True)
        gap_end = -1
        for frame in self.declared:
            while gaps and gaps[-1][0] < frame:
                gap_end = max(gap_end, gaps.pop()[1])
            if frame >= gap_end:
                frames.add(frame)
        return sorted(frames)


def subset_of(element: Element, otherwise: str) -> str:
    """Return the split that an image or a track belongs to."""
    subset = canonical_split(element.get("subset", ""))
    return otherwise if subset in ("", "default") else subset


def read_videos(path: Path, root: Element, split: str, builder: Builder) -> list[Video]:
    """Return the videos of one file that have tracks. A project's export holds those of several tasks."""
    tasks = {task.findtext("id", "").strip(): task for task in root.iterfind("meta//task")}
    lone = [*tasks.values(), *root.iterfind("meta/job")]
    usual_size = root.find("meta//original_size")
    usual_step = _step(root.findtext("meta//frame_filter", ""))
    videos: dict[tuple[str, str], Video] = {}
    task_of: dict[Video, Element] = {}
    for index, track in enumerate(root.iterfind("track"), 1):
        task_id = track.get("task_id", "")
        task = tasks.get(task_id, lone[0] if len(lone) == 1 else Element("task"))
        key = task_id, subset_of(track, split)
        if key not in videos:
            videos[key] = _new_video(path, task, task_id, key[1], usual_size)
            task_of[videos[key]] = task
        step = _step(task.findtext("frame_filter", "")) if len(task) else usual_step
        _add_track(track, f"{path}, track number {index}", videos[key], step, builder)

    if root.find("image") is None:
        _declare_frames(task_of, list(tasks.values()))
        tracked = set(task_of.values())
        for task_id, task in tasks.items():
            if task not in tracked:
                name = task.findtext("name") or task_id
                builder.warn("These tasks have no tracks, and are left out", f"{name} in {path.name}")
    return [videos[key] for key in sorted(videos)]


def add_frames(
    videos: list[Video], source: Source, builder: Builder
) -> Iterator[tuple[int, int, TrackShape]]:
    """Add an image for each frame, and yield the image, the frame's number and each shape in it."""
    if videos:
        check_frame_count(videos[0].path, sum(len(video.declared) for video in videos))
    frames = {video: video.frames() for video in videos}
    uses = Counter(frame for numbers in frames.values() for frame in numbers)
    files = _frame_files(frames, uses, source, builder)
    for video, numbers in frames.items():
        has_files = any((video, frame) in files for frame in numbers)
        prefix = f"{video.folder_names[0]}/" if any(uses[frame] > 1 for frame in numbers) else ""
        for frame in numbers:
            file = files.get((video, frame))
            # CVAT leaves deleted frames out of its export, though it still counts them.
            if file or frame in video.shapes or not has_files:
                image = builder.add_image(f"{prefix}frame_{frame:06}", *video.size, file, video.split)
                for shape in video.shapes.get(frame, []):
                    yield image, frame, shape


def _new_video(path: Path, task: Element, task_id: str, split: str, usual_size: Element | None) -> Video:
    size = task.find("original_size")
    size = usual_size if size is None else size
    height, width = (None if size is None else size.findtext(side) for side in ("height", "width"))
    names = [
        file_name(task.findtext("name", "")),
        PurePosixPath(file_name(task.findtext("source", ""))).stem,
        task_id and f"task_{task_id}",
        task.findtext("subset", ""),
        path.parent.name or "video",
    ]
    return Video(path, split, (height, width), [name.strip() for name in names if name.strip()])


def _add_track(track: Element, place: str, video: Video, step: int, builder: Builder) -> None:
    origin = builder.add_origin(f"{place}, frame")
    timeline = []
    for shape in track:
        if not _WHOLE_NUMBER.fullmatch(frame := shape.get("frame", "")):
            if shape.tag != "attribute":
                builder.skip(Reason.MALFORMED, f"frame {frame!r}", origin, -1, None, video.split)
            continue
        visible = not is_set(shape.get("outside"))
        timeline.append((int(frame), visible))
        if visible:
            video.shapes[int(frame)].append(TrackShape(track.get("label", ""), shape, origin))
    for (start, visible), (end, _) in pairwise(sorted(timeline)):
        if visible and end - start > step:
            video.gaps.append((start, end))
            builder.warn("These tracks skip frames, which are not interpolated", place)


def _step(frame_filter: str) -> int:
    found = re.search(r"step=(\d{1,9})", frame_filter)
    return max(int(found[1]), 1) if found else 1


def _own_frames(task: Element) -> range:
    """Return a task's frames, as its own video numbers them."""
    texts = (task.findtext(tag, "") for tag in ("start_frame", "stop_frame", "size"))
    start, stop, size = (int(text) if _WHOLE_NUMBER.fullmatch(text) else None for text in texts)
    start = start or 0
    step = _step(task.findtext("frame_filter", ""))
    if size is not None:
        return range(start, start + size * step, step)
    return range(0) if stop is None else range(start, stop + 1, step)


def _declare_frames(task_of: dict[Video, Element], tasks: list[Element]) -> None:
    """Give each video its task's frames, in whichever numbering its tracks follow.

    A project's export numbers the frames of a subset's tasks one after another. Other exports do not.
    """
    own = {task: _own_frames(task) for task in [*tasks, *task_of.values()]}
    continued = dict(own)
    ends: Counter[str] = Counter()
    for task in tasks:
        frames = own[task]
        subset = task.findtext("subset", "")
        continued[task] = range(frames.start + ends[subset], frames.stop + ends[subset], frames.step)
        ends[subset] += frames.stop
    for numbering in (continued, own):
        if all(frame in numbering[task] for video, task in task_of.items() for frame in video.shapes):
            for video, task in task_of.items():
                video.declared = numbering[task]
            return


def _frame_files(
    frames: dict[Video, list[int]], uses: Counter[int], source: Source, builder: Builder
) -> dict[tuple[Video, int], Path]:
    """Find each frame's file. A file that several videos could mean goes to the one whose folder it is in."""
    claims = defaultdict(list)
    for video, numbers in frames.items():
        finder = source.finder(video.path.parent, video.split)
        own_folders = set(map(fold_case, video.folder_names))
        for frame in numbers:
            names = [f"frame_{frame:06}"]
            if uses[frame] > 1:
                names = [f"{folder}/{names[0]}" for folder in video.folder_names]
            found = filter(None, map(finder.search, names))
            fits = {file: len(own_folders.intersection(map(fold_case, file.parent.parts))) for file in found}
            if fits:
                best = max(fits, key=fits.__getitem__)
                claims[best].append((fits[best], video, frame))
    files = {}
    for file, rivals in claims.items():
        best_fit = max(fit for fit, *_ in rivals)
        winners = [(video, frame) for fit, video, frame in rivals if fit == best_fit]
        if len(winners) == 1:
            files[winners[0]] = file
        else:
            builder.warn(
                "These files could be a frame of several videos, and are not used. Put each video's frames "
                "in a folder that is named after its task",
                file,
            )
    return files
