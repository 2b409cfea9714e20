"""An audit's tables, which the terminal and the page both show, as plain text cells."""

from collections.abc import Callable, Sequence

from anchorkit.analysis.audit.advice import Advice, Remedy
from anchorkit.analysis.audit.audit import Audit
from anchorkit.analysis.audit.causes import CAUSES
from anchorkit.analysis.audit.outcomes import VERDICTS
from anchorkit.analysis.audit.tally import Tally
from anchorkit.assign.assigner import MatchRule
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.report.tables import Bar, Row, Table
from anchorkit.text import percent, printable

_TALLY_HEADERS = "boxes", *VERDICTS, "best IoU", "positives"


def by_recipe(audits: Sequence[Audit]) -> Table:
    return _overall("By recipe", audits, [audit.recipe.name for audit in audits])


def before_and_after(audits: Sequence[Audit]) -> Table:
    """A fit's two audits, or the one of the recipe that it kept."""
    title = "Before and after" if len(audits) > 1 else "As it is"
    return _overall(title, audits, ["current", "fitted"][: len(audits)])


def by_size(audits: Sequence[Audit]) -> Table:
    """This and the next three tables take one audit, or two: before and after."""
    bands = [audit.by_bands_of(audits[0].sizes) for audit in audits]
    table = _verdict_table("By size", "√area, px", bands, list(bands[0]))
    return _in_terms_of(audits[0].rule, table)


def by_class(audits: Sequence[Audit]) -> Table:
    tallies = audits[0].by_class
    worst_first = sorted(
        tallies, key=lambda name: (tallies[name].share("covered"), tallies[name].mean_best_iou)
    )
    table = _verdict_table("By class", "class", [audit.by_class for audit in audits], worst_first)
    return _in_terms_of(audits[0].rule, table)


def by_cause(audits: Sequence[Audit]) -> Table:
    counts = [audit.by_cause for audit in audits]
    longest = max((sum(row.values()) for table in counts for row in table.values()), default=1)
    rows = []
    for cause in dict.fromkeys(cause for table in counts for cause in table):
        found = [table.get(cause, {"fallback": 0, "missed": 0}) for table in counts]
        cells = [_change(f"{row[verdict]:,}" for row in found) for verdict in ("fallback", "missed")]
        bars = [{verdict: count / longest for verdict, count in row.items()} for row in found]
        rows.append(Row(CAUSES[cause], cells, bars))
    return Table("Why boxes are not covered", ("cause", "fallback", "missed"), rows)


def positives_by_level(audits: Sequence[Audit]) -> Table:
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
    return _verdict_table("By level of the best anchor", "level", [audit.by_level], list(audit.by_level))


def remedies(advice: Advice) -> Table:
    current = advice.current
    any_sharing = any(remedy.sharing for remedy in (current, *advice.remedies))

    def row(remedy: Remedy) -> Row:
        gain = 100 * (remedy.tally.share("covered") - current.tally.share("covered"))
        _, covered, _, missed, iou, _ = _tally_cells([remedy.tally])
        cost = f"×{remedy.anchors_per_image / current.anchors_per_image:.2f}"
        comparable = remedy.is_comparable_to(current)
        change = "" if remedy is current else f"{gain:+.1f}" if comparable else "n/a"
        cells = [covered, change, missed, *[f"{remedy.sharing:,}"] * any_sharing, iou]
        cells.append(f"{remedy.anchors_per_image:,.0f}" if remedy is current else cost)
        return Row(remedy.options or remedy.change, cells, [_verdict_bar(remedy.tally)])

    headers = "option", "covered", "gain", "missed", *["sharing"] * any_sharing, "best IoU", "anchors"
    table = Table("What would help", headers, [row(remedy) for remedy in (current, *advice.remedies)])
    return _in_terms_of(current.recipe.rule, table)


def levels(anchors: AnchorGrid) -> Table:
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
        iou = "n/a" if audit.recipe.rule.test == "centre" else iou
        positives = f"{positives} candidates" if audit.counted == "candidates" else positives
        cells = [*verdicts, iou, positives, f"{audit.anchors_per_image:,.0f}"]
        rows.append(Row(printable(name), cells, [_verdict_bar(audit.overall)]))
    return Table(title, ("", *_TALLY_HEADERS[1:], "anchors"), rows)


def _in_terms_of(rule: MatchRule, table: Table) -> Table:
    """Leave out IoU where only centres count, and call candidates by their name."""
    shown = [
        at for at, header in enumerate(table.headers[1:]) if header != "best IoU" or rule.test != "centre"
    ]
    names = {"positives": "candidates"} if rule.reads_predictions else {}
    headers = table.headers[0], *(names.get(table.headers[at + 1], table.headers[at + 1]) for at in shown)
    return Table(
        table.title, headers, [row._replace(cells=[row.cells[at] for at in shown]) for row in table.rows]
    )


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
    shown = [_TALLY_HEADERS.index(header) for header in ("boxes", "covered", "missed", "best IoU")]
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
