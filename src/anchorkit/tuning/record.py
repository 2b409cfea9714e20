"""The record of a folder of runs: what each run was started with, and what it scored.

It is what keeps a continued comparison from mixing runs that were trained on different things.
"""

from pathlib import Path

import msgspec

from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_LABEL_BYTES
from anchorkit.outputs import OutputFolder
from anchorkit.tuning.trainer import Score

FORMAT_VERSION = 1
_RECORD_FILE = "runs.json"
_RESULTS_FILE = "compare.json"

# These inputs are stored as digests, so a message can say only that they changed.
_DIGESTS = {
    "weights": "other starting weights",
    "data": "other images or labels",
    "recipe": "another recipe or input size",
}


class RunEntry(msgspec.Struct):
    """One run: its inputs, its score at each epoch that was scored, and whether it diverged."""

    inputs: dict[str, str]
    scores: dict[int, Score] = {}
    diverged: bool = False

    def differences(self, inputs: dict[str, str]) -> list[str]:
        """Return how the run's inputs differ from these, in words."""
        if self.inputs.get("trainer") != inputs.get("trainer"):
            return ["another trainer"]
        return [
            _DIGESTS.get(name) or f"{name} {self.inputs.get(name, 'unset')}, not {inputs.get(name, 'unset')}"
            for name in inputs | self.inputs
            if self.inputs.get(name) != inputs.get(name)
        ]


class _Versioned(msgspec.Struct):
    anchorkit_runs: int


class _Content(_Versioned):
    runs: dict[str, RunEntry]


class RunsRecord:
    """The two files that a comparison keeps beside its runs: runs.json and compare.json.

    Attributes:
        entries: each run's entry, by the name of its folder.
    """

    def __init__(self, folder: Path) -> None:
        self._files = OutputFolder(folder, "compare")
        self.entries = _read(folder / _RECORD_FILE)
        # Release 0.1 wrote compare.json with no journal.
        self._has_old_results = b'"anchorkit_compare"' in read_head(folder / _RESULTS_FILE)
        if not self._has_old_results:
            self._files.check([_RESULTS_FILE])
        self._files.check([_RECORD_FILE])

    def save(self) -> None:
        """Write the entries."""
        self._files.write(_RECORD_FILE, _as_json(_Content(FORMAT_VERSION, self.entries)))

    def save_results(self, results: object) -> None:
        """Write compare.json."""
        if self._has_old_results:
            (self._files.path / _RESULTS_FILE).unlink(missing_ok=True)
        self._files.write(_RESULTS_FILE, _as_json(results))


def _as_json(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def _read(path: Path) -> dict[str, RunEntry]:
    if b'"anchorkit_runs"' not in read_head(path):
        return {}
    text = read_text(path, MAX_LABEL_BYTES)
    try:
        version = msgspec.json.decode(text, type=_Versioned).anchorkit_runs
        if version == FORMAT_VERSION:
            return msgspec.json.decode(text, type=_Content).runs
    except (msgspec.DecodeError, RecursionError) as error:
        raise AnchorkitError(f"{path}: is damaged ({error}). Use a new folder for the runs.") from None
    raise AnchorkitError(f"{path}: has format {version}, which this release cannot read. Upgrade anchorkit.")
