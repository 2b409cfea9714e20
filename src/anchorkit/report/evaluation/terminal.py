"""An evaluation as text. What to change comes last, where the eye rests."""

from rich.text import Text

from anchorkit.analysis.evaluation.change import LEAVES_OUT_SEEDS
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.report.blocks import Blocks, bullets, note, pairs, paragraph, titled
from anchorkit.report.evaluation import tables
from anchorkit.text import printable


def evaluation_blocks(evaluation: Evaluation) -> Blocks:
    data = evaluation.to_dict()
    yield from titled(tables.average_precision(data))
    yield from paragraph(tables.lead(data), "bold")
    yield bullets(tables.remarks(data))
    for table in (
        *(tables.reasons(data), tables.kinds(data), tables.by_class(data)),
        *(tables.by_size(evaluation, data), tables.by_cause(data)),
    ):
        yield from titled(table)
    if change := evaluation.change:
        yield from paragraph(change.verdict, "bold")
        yield bullets([tables.the_other(change), LEAVES_OUT_SEEDS])
        for table in tables.turnover(change):
            yield from titled(table)

    yield from paragraph("What to change" if evaluation.findings else "Nothing stands out to change", "bold")
    for finding in evaluation.findings:
        yield pairs([(f"{100 * finding.at_stake:+5.1f}", printable(finding.text))])
        yield Text(f"         {printable(finding.command)}", "cyan", no_wrap=True)
    if evaluation.findings:
        yield note(tables.AT_STAKE)
    yield from paragraph(evaluation.anchors, "")
