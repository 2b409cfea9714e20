"""anchorkit check"""

import json
from typing import Annotated

from cyclopts import Parameter

from anchorkit.errors import AnchorkitError
from anchorkit.progress import terminal_progress


def check(
    *,
    device: str | None = None,
    as_json: Annotated[bool, Parameter(name="--json", show_default=False)] = False,
) -> None:
    """Run every operator and every preset on a device, and compare each with the PyTorch reference.

    It prints what a bug report needs: the versions, each result and each speed-up. It takes about a minute,
    and the exit code is 1 if anything differs or fails.

    Args:
        device: Such as cpu, cuda:1 or mps. By default a GPU, if there is one.
        as_json: Print the results as JSON.
    """
    from anchorkit.analysis import selfcheck
    from anchorkit.devices import choose_device, compute_dtype
    from anchorkit.report.blocks import print_blocks
    from anchorkit.report.checkup import checkup_blocks

    chosen = choose_device(device)
    with terminal_progress() as progress:
        checkup = selfcheck.check(chosen, compute_dtype("auto", chosen), progress)
    if as_json:
        print(json.dumps(checkup.to_dict(), indent=2))
    else:
        print_blocks(checkup_blocks(checkup))
    if checkup.failed:
        raise AnchorkitError(
            f"The check failed for {', '.join(checkup.failed)}. Please report it with the output above. "
            "ANCHORKIT_BACKEND=reference runs without the kernels."
        )
