import os
import warnings

import numpy as np
import pytest
from support.videos import frame_times, write_video

from anchorkit.inference import video


def read_with_warnings(path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return len(list(video.frames(path))), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", ["clip.mkv", "clip.avi", "clip.mp4"])
def test_a_truncated_video_is_named_and_a_whole_one_is_not(tmp_path, name):
    path = write_video(tmp_path / name, range(0, 1600, 40))
    assert read_with_warnings(path) == (40, [])
    os.truncate(path, path.stat().st_size * 2 // 3)
    count, [message] = read_with_warnings(path)
    assert 0 < count < 40
    assert f"{name}: is cut short" in message


def test_sound_that_outlasts_the_picture_is_no_truncation(tmp_path):
    assert read_with_warnings(write_video(tmp_path / "clip.mkv", [0, 40, 80], sound_seconds=2)) == (3, [])


def test_written_frames_keep_their_times(tmp_path):
    times = [0, 40, 80, 480, 880, 2000]
    with video.writing(tmp_path / "out.mp4") as add:
        for frame in video.timed_frames(write_video(tmp_path / "clip.mkv", times)):
            add(frame)
    assert frame_times(tmp_path / "out.mp4") == pytest.approx([time / 1000 for time in times])


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda pixels: np.rot90(pixels, 2)),
        ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
    ],
)
def test_frames_are_turned_and_mirrored_as_a_player_shows_them(tmp_path, matrix, shown):
    path = write_video(tmp_path / "clip.mp4", [0])
    [stored] = video.frames(path)
    content = bytearray(path.read_bytes())
    start = content.index(b"tkhd") + 44  # where ISO 14496-12 puts the track's matrix, in 16.16 fixed point
    for value, place in zip(matrix, (0, 1, 3, 4), strict=True):
        content[start + 4 * place : start + 4 * place + 4] = (value << 16).to_bytes(4, "big", signed=True)
    path.write_bytes(content)
    [frame] = video.frames(path)
    np.testing.assert_array_equal(frame, shown(np.asarray(stored)))
