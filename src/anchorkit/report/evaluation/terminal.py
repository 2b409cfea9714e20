"""An evaluation in the terminal: the mAP and what to change, and the tables only on request."""

from rich.text import Text

from anchorkit.analysis.evaluation.change import INTERVAL_NOTE
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.report.blocks import Blocks, bullets, command_line, note, pairs, paragraph, titled
from anchorkit.report.evaluation import summary, tables
from anchorkit.report.evaluation.commands import closing_step, findings_to_show
from anchorkit.text import printable

_GAIN_WIDTH = len("measured +10.0")


def evaluation_blocks(evaluation: Evaluation, *, verbose: bool) -> Blocks:
    """Yield the answer and the next steps, followed by every table if `verbose`."""
    yield Text(printable(summary.headline(evaluation)), "bold")
    yield bullets(summary.remarks(evaluation))
    if change := evaluation.change:
        yield from paragraph(printable(change.verdict), "bold")
        yield bullets([tables.other_side(change), INTERVAL_NOTE])

    yield from paragraph(summary.findings_title(evaluation), "bold")
    for finding in findings_to_show(evaluation):
        yield pairs([(summary.gain(finding).ljust(_GAIN_WIDTH), printable(finding.text))])
        if finding.command:
            yield command_line(finding.command, _GAIN_WIDTH + 4)
    if evaluation.findings:
        yield note(summary.GAINS_NOTE)
    if evaluation.scores.audit:
        yield from paragraph(evaluation.anchors, "")
    if step := closing_step(evaluation):
        yield from paragraph(step.purpose, "")
        yield command_line(step.command)

    if verbose:
        yield from _details(evaluation)
    else:
        yield from paragraph("--verbose adds the errors by reason, class and size.", "dim")


def _details(evaluation: Evaluation) -> Blocks:
    data = evaluation.to_dict()
    for table in (*tables.errors(data).values(), *tables.breakdowns(evaluation, data).values()):
        yield from titled(table)
    if evaluation.change:
        for table in tables.turnover(evaluation.change):
            yield from titled(table)
    yield from paragraph("Terms", "bold")
    yield bullets(tables.terms(data))
