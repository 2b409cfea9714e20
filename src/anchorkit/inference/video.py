"""Reads and writes video files, through PyAV."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_packages
from anchorkit.limits import MAX_IMAGE_PIXELS

_SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv"
# FFmpeg picks a format by the content, and would follow a playlist to other files or hosts.
_CONTAINERS_ONLY = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf"}
_USUAL_RATE = 25  # frames a second, for a file that states none
_TICK = Fraction(1, 90_000)  # seconds; the usual clock of MPEG streams
_DURATION_TOLERANCE = 2.5  # frames; containers round their duration, and may leave out the last frame's


class Frame(NamedTuple):
    """One frame as upright RGB, and when it is shown, in seconds."""

    image: Image.Image
    time: float


def is_video(path: Path) -> bool:
    """Tell whether a file's suffix is a video's."""
    return path.suffix.lower() in _SUFFIXES


def frames(path: Path) -> Iterator[Image.Image]:
    """Yield each frame as upright RGB."""
    return (frame.image for frame in timed_frames(path))


def timed_frames(path: Path) -> Iterator[Frame]:
    """Yield each frame with its time. A warning says if the file ends before its stated duration."""
    with _opened(path) as stream:
        interval = 1 / _rate(stream)
        count = 0
        end = 0.0
        is_cut = False
        # The stated duration covers every stream, and the sound may outlast the picture.
        for packet in stream.container.demux():
            if packet.pts is not None or packet.dts is not None:
                start = packet.dts if packet.pts is None else packet.pts
                end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            is_cut |= packet.is_corrupt
            for frame in packet.decode():
                yield Frame(_upright(frame), float(count * interval) if frame.time is None else frame.time)
                count += 1
        if not count:
            raise _damaged(path)
        if is_cut or end + _DURATION_TOLERANCE * interval < _stated_seconds(stream):
            warnings.warn(
                f"{path}: is cut short or damaged. Only {count:,} frames could be read. Copy the file again.",
                stacklevel=2,
            )


@contextmanager
def writing(path: Path) -> Iterator[Callable[[Frame], None]]:
    """Yield a function that adds a frame, at its own time, to an MP4 file."""
    import av

    with av.open(f"file:{path}", "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=_USUAL_RATE)
        stream.codec_context.time_base = _TICK
        last_tick = -1

        def add(frame: Frame) -> None:
            nonlocal last_tick
            if not stream.codec_context.is_open:  # H.264 needs even sides.
                stream.width, stream.height = (side + side % 2 for side in frame.image.size)
            encoded = av.VideoFrame.from_image(frame.image)
            last_tick = max(round(frame.time / _TICK), last_tick + 1)
            encoded.pts = last_tick
            encoded.time_base = _TICK
            container.mux(stream.encode(encoded))

        yield add
        container.mux(stream.encode())


def _upright(frame: Any) -> Image.Image:
    """Turn and mirror a frame as its display matrix says, which maps (x, y) to (ax + cy, bx + dy)."""
    image: Image.Image = frame.to_image()
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        a, d = c, b
    if a < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if d < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image


def _rate(stream: Any) -> Fraction:
    return Fraction(stream.average_rate or _USUAL_RATE).limit_denominator(1001)


def _stated_seconds(stream: Any) -> float:
    """Return the duration in the file's header."""
    if stream.container.format.name == "avi":  # FFmpeg shortens its duration to fit the file's size.
        return float(stream.frames * stream.time_base)
    return (stream.container.duration or 0) / 1e6


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_packages("av")
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_CONTAINERS_ONLY) as container:
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_IMAGE_PIXELS:
                raise AnchorkitError(
                    f"{path}: has more than the limit of {MAX_IMAGE_PIXELS:,} pixels in a frame."
                )
            yield stream
    except (av.FFmpegError, IndexError):
        raise _damaged(path) from None


def _damaged(path: Path) -> AnchorkitError:
    return AnchorkitError(f"{path}: is damaged, or is not a video. Replace or remove it.")
