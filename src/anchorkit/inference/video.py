"""Video files in and out, through PyAV."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.files import draft_of
from anchorkit.limits import MAX_IMAGE_PIXELS

_SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv"
# FFmpeg goes by the content, and would follow a playlist to other files or hosts.
_CONTAINERS_ONLY = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf"}


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def frames(path: Path) -> Iterator[Image.Image]:
    """Yield each frame as upright RGB."""
    with _opened(path) as stream:
        for frame in stream.container.decode(stream):
            yield frame.to_image().rotate(frame.rotation, expand=True)


def frame_rate(path: Path) -> Fraction:
    with _opened(path) as stream:
        return Fraction(stream.average_rate or 25).limit_denominator(1001)


@contextmanager
def writing(path: Path, rate: Fraction) -> Iterator[Callable[[Image.Image], None]]:
    """Yield a function that adds a frame to an MP4 file, which appears only once it is whole."""
    import av

    with draft_of(path) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=rate)

        def add(picture: Image.Image) -> None:
            if not stream.codec_context.is_open:  # H.264 needs even sides.
                stream.width, stream.height = (side + side % 2 for side in picture.size)
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))

        yield add
        container.mux(stream.encode())


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require_extra("av")
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", container_options=_CONTAINERS_ONLY) as container:
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_IMAGE_PIXELS:
                raise AnchorkitError(
                    f"{path}: has more than the limit of {MAX_IMAGE_PIXELS:,} pixels a frame."
                )
            yield stream
    except (av.FFmpegError, IndexError):
        raise AnchorkitError(f"{path}: is damaged, or is not a video. Replace or remove it.") from None
