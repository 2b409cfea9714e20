"""Small videos of noise."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, milliseconds, sound_seconds=0):
    """Write a 48 × 64 video with a frame at each of these times, which are multiples of 40."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4", rate=25)
        stream.width, stream.height = 64, 48
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono") if sound_seconds else None
        for time in milliseconds:
            pixels = np.random.default_rng(time).integers(0, 256, (48, 64, 3), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = time // 40
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), layout="mono")
            silence.sample_rate = 8000
            container.mux(sound.encode(silence))
    return path


def frame_times(path):
    """Return when each frame is shown, in seconds."""
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]
