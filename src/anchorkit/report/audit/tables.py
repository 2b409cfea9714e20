"""Builds an audit's tables. Those that take several audits show one, or two as "before → after"."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from anchorkit.analysis.audit.advice import Advice, Remedy
from anchorkit.analysis.audit.causes import CAUSES
from anchorkit.analysis.audit.outcomes import VERDICTS
from anchorkit.analysis.audit.result import Audit
from anchorkit.analysis.audit.tally import Tally
from anchorkit.assign.assigner import MatchRule
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.report.audit.commands import remedy_name
from anchorkit.report.audit.findings import VERDICT_WORDS, advice_note, goes_by_centres
from anchorkit.report.tables import Bar, Row, Table
from anchorkit.text import percent, printable

_TALLY_HEADERS = "boxes", *VERDICT_WORDS.values(), "best IoU", "positives"


def by_recipe(audits: Sequence[Audit]) -> Table:
    """Return the totals of each recipe."""
    return _overall("By recipe", audits, [audit.recipe.name for audit in audits])


def before_and_after(audits: Sequence[Audit]) -> Table:
    """Return the totals of a fit's two audits, or of the one recipe that it kept."""
    title = "Before and after" if len(audits) > 1 else "As it is"
    return _overall(title, audits, ["current", "fitted"][: len(audits)])


def by_size(audits: Sequence[Audit]) -> Table:
    """Return the verdicts for each band of box sizes."""
    bands = [audit.by_bands_of(audits[0].sizes) for audit in audits]
    table = _verdict_table("By size", "√area, px", bands, list(bands[0]))
    return _in_terms_of(audits[0].rule, table)


def by_class(audits: Sequence[Audit]) -> Table:
    """Return the verdicts for each class, the least covered first."""
    tallies = audits[0].by_class
    worst_first = sorted(
        tallies, key=lambda name: (tallies[name].share("covered"), tallies[name].mean_best_iou)
    )
    table = _verdict_table("By class", "class", [audit.by_class for audit in audits], worst_first)
    return _in_terms_of(audits[0].rule, table)


def by_cause(audits: Sequence[Audit]) -> Table:
    """Return how many boxes have each cause."""
    counts = [audit.by_cause for audit in audits]
    longest = max((sum(row.values()) for table in counts for row in table.values()), default=1)
    rows = []
    for cause in dict.fromkeys(cause for table in counts for cause in table):
        found = [table.get(cause, {"fallback": 0, "missed": 0}) for table in counts]
        cells = [_change(f"{row[verdict]:,}" for row in found) for verdict in ("fallback", "missed")]
        bars = [{verdict: count / longest for verdict, count in row.items()} for row in found]
        rows.append(Row(CAUSES[cause], cells, bars))
    return Table("Why boxes are not covered", ("cause", "fallback", "unassigned"), rows)


def positives_by_level(audits: Sequence[Audit]) -> Table:
    """Return each level's share of the positives."""
    if len({audit.recipe.generator.strides for audit in audits}) > 1:
        audits = audits[-1:]
    totals = [max(sum(level.positives for level in audit.level_use), 1) for audit in audits]
    rows = []
    for levels in zip(*(audit.level_use for audit in audits), strict=True):
        shares = [level.positives / total for level, total in zip(levels, totals, strict=True)]
        cells = [
            _change(dict.fromkeys(f"{level.anchors_per_image:,.0f}" for level in levels)),
            _change(f"{level.positives:,}" for level in levels),
            _change(map(percent, shares)),
        ]
        rows.append(Row(levels[0].name, cells, [{"amount": share} for share in shares]))
    return Table(
        f"{audits[0].counted.capitalize()} by level",
        ("level", "anchors per image", audits[0].counted, "share"),
        rows,
    )


def by_level(audit: Audit) -> Table:
    """Return the verdicts by the level of each box's best anchor."""
    return _verdict_table("By level of the best anchor", "level", [audit.by_level], list(audit.by_level))


def remedies(audit: Audit, advice: Advice, *, every_remedy: bool) -> Table:
    """Return each remedy's coverage. Those that count coverage differently need `every_remedy`."""
    current = advice.current
    shown = [remedy for remedy in advice.remedies if every_remedy or remedy.is_comparable_to(current)]
    any_sharing = any(remedy.sharing for remedy in (current, *shown))

    def row(remedy: Remedy) -> Row:
        _, covered, _, missed, iou, _ = _tally_cells([remedy.tally])
        gain = ""
        cost = f"{current.anchors_per_image:,.0f}"
        if remedy is not current:
            cost = f"×{remedy.anchors_per_image / current.anchors_per_image:.2f}"
            if remedy.is_comparable_to(current):
                gain = f"{100 * (remedy.tally.share('covered') - current.tally.share('covered')):+.1f}"
        sharing = [f"{remedy.sharing:,}"] if any_sharing else []
        name = (
            remedy_name(remedy, audit) if audit.trainer == "ultralytics" else remedy.options or remedy.change
        )
        return Row(name, [covered, gain, missed, *sharing, iou, cost], [_verdict_bar(remedy.tally)])

    sharing_header = ["sharing"] if any_sharing else []
    headers = "change", "covered", "gain", "unassigned", *sharing_header, "best IoU", "anchors"
    rows = [row(remedy) for remedy in (current, *shown)]
    table = Table("What would help", headers, rows, advice_note(advice, every_remedy=every_remedy))
    return _in_terms_of(current.recipe.rule, table)


def levels(anchors: AnchorGrid) -> Table:
    """Return each level's stride, grid and count of anchors."""
    rows = [
        Row(
            str(level.index),
            [
                " × ".join(dict.fromkeys(f"{stride:.4g}" for stride in level.stride)),
                "{} × {}".format(*level.grid_size),
                str(level.anchors_per_cell),
                f"{len(level):,}",
            ],
            [{"amount": len(level) / len(anchors)}],
        )
        for level in anchors.levels
    ]
    return Table("Levels", ("level", "stride", "rows × columns", "per cell", "anchors"), rows)


def _overall(title: str, audits: Sequence[Audit], names: Sequence[str]) -> Table:
    rows = []
    for audit, name in zip(audits, names, strict=True):
        _, *verdicts, iou, positives = _tally_cells([audit.overall])
        if goes_by_centres(audit):
            iou = ""
        if audit.counted == "candidates":
            positives += " candidates"
        cells = [*verdicts, iou, positives, f"{audit.anchors_per_image:,.0f}"]
        rows.append(Row(printable(name), cells, [_verdict_bar(audit.overall)]))
    table = Table(title, ("", *_TALLY_HEADERS[1:], "anchors"), rows)
    return _without("best IoU", table) if all(map(goes_by_centres, audits)) else table


def _in_terms_of(rule: MatchRule, table: Table) -> Table:
    """Leave out IoU where only centres count, and call candidates by their name."""
    if rule.reads_predictions:
        table = replace(
            table, headers=[header.replace("positives", "candidates") for header in table.headers]
        )
    return _without("best IoU", table) if rule.test == "centre" else table


def _without(header: str, table: Table) -> Table:
    kept = [column for column, name in enumerate(table.headers[1:]) if name != header]
    rows = [row._replace(cells=[row.cells[column] for column in kept]) for row in table.rows]
    return replace(table, headers=[name for name in table.headers if name != header], rows=rows)


def _verdict_bar(tally: Tally) -> Bar:
    return {verdict: tally.share(verdict) for verdict in VERDICTS}


def _verdict_table(title: str, key: str, tables: Sequence[dict[str, Tally]], names: Sequence[str]) -> Table:
    rows = []
    for name in names:
        tallies = [table[name] for table in tables]
        rows.append(Row(printable(name), _tally_cells(tallies), [_verdict_bar(tally) for tally in tallies]))
    if len(tables) == 1:
        return Table(title, (key, *_TALLY_HEADERS), rows)
    # With two figures in a cell there is room for fewer columns, and the bars still show the fallbacks.
    shown = [_TALLY_HEADERS.index(header) for header in ("boxes", "covered", "unassigned", "best IoU")]
    rows = [row._replace(cells=[row.cells[column] for column in shown]) for row in rows]
    return Table(title, (key, *(_TALLY_HEADERS[column] for column in shown)), rows)


def _tally_cells(tallies: Sequence[Tally]) -> list[str]:
    return [
        f"{tallies[0].boxes:,}",
        *(_change(percent(tally.share(verdict)) for tally in tallies) for verdict in VERDICTS),
        _change(f"{tally.mean_best_iou:.3f}" for tally in tallies),
        _change(f"{tally.positives_per_box:.1f}" for tally in tallies),
    ]


_change: Callable[..., str] = " → ".join
