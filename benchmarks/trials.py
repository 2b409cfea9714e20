"""What the training benchmarks share: locks on runs, so that several processes can work, and tables."""

import fcntl
import statistics
from contextlib import contextmanager


@contextmanager
def claimed(path):
    """Yield whether this process alone works on `path`. The system frees the lock if the process dies."""
    with path.with_name(f".{path.name}.lock").open("w") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def spread(results, key):
    """Return the mean in per cent, with the sample's standard deviation if there are several runs."""
    values = [100 * result[key] for result in results]
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"


def print_table(header, rows):
    for cells in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(cells)} |")
