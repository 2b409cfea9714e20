"""An estimate of how long the remaining runs will take."""

import time
from collections.abc import Hashable, Mapping


class TimeLeft:
    """Measures the rate of work across all devices. An epoch's work is proportional to its arm's compute."""

    def __init__(self) -> None:
        self._planned: dict[Hashable, tuple[float, float]] = {}
        self._epochs_done: dict[Hashable, float] = {}
        self._work_timed = 0.0
        self._started: float | None = None

    def plan(self, runs: Mapping[Hashable, tuple[float, float]]) -> None:
        """Set the runs that are still expected, each as its last epoch and its compute."""
        self._planned = dict(runs)

    def advance(self, run: Hashable, epochs_done: float) -> None:
        """Note how far a run has come. Its first report is not timed, since a resumed run starts late."""
        if self._started is None:
            self._started = time.monotonic()
        if run in self._epochs_done and run in self._planned:
            self._work_timed += (epochs_done - self._epochs_done[run]) * self._planned[run][1]
        self._epochs_done[run] = epochs_done

    def drop(self, run: Hashable) -> None:
        """Stop expecting a run."""
        self._planned.pop(run, None)

    @property
    def seconds(self) -> float | None:
        """The estimate, or None before any work has been timed."""
        if self._started is None or self._work_timed <= 0:
            return None
        work_left = sum(
            max(epochs - self._epochs_done.get(run, 0), 0) * compute
            for run, (epochs, compute) in self._planned.items()
        )
        return work_left * (time.monotonic() - self._started) / self._work_timed

    def __str__(self) -> str:
        seconds = self.seconds
        if not seconds:
            return ""
        hours, minutes = divmod(round(seconds / 60), 60)
        if hours:
            return f"About {hours} h {minutes} min left."
        return f"About {minutes} min left." if minutes else "Under a minute left."
