"""anchorkit demo"""

from pathlib import Path

from anchorkit.cli.fit import deliver
from anchorkit.cli.options import check_outputs
from anchorkit.outputs import OutputFolder
from anchorkit.progress import terminal_progress
from anchorkit.text import printable

_NAME = "synthetic-harbour"


def demo(*, out: Path = Path("anchorkit-demo")) -> None:
    """Audit a small synthetic dataset, fit anchors to it, and write the report.

    Args:
        out: The folder for the dataset, the fitted recipe and the report.
    """
    recipe = out / "fitted.yaml"
    report = out / "report.html"
    check_outputs([recipe, report], [])
    with terminal_progress() as progress:
        progress("Drawing a synthetic dataset", 0, 0)
        from anchorkit.analysis.audit.audit import audit
        from anchorkit.cli.demo_dataset import write_harbour
        from anchorkit.report.audit.commands import AuditRequest
        from anchorkit.report.audit.terminal import audit_blocks
        from anchorkit.report.blocks import print_blocks
        from anchorkit.tuning.fit import fit

        audited = audit(write_harbour(OutputFolder(out, "demo"), _NAME), progress=progress)
        fitted = fit(audited.dataset, audited.recipe, held_out=0.5, progress=progress)

    print(f"This dataset is synthetic: the demo drew it into {printable(out / _NAME)}.\n")
    print_blocks(audit_blocks(audited, _NAME, AuditRequest((str(out / _NAME),), audited.recipe.name)))
    print()
    deliver(fitted, _NAME, recipe, report)
