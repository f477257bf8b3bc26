"""Summarises a result: as one line for `repr`, and as a table for a notebook.

The command line shares the tables' cells. In both, a heading that ends in `>` aligns its column to the right.
"""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from hubquant.records.results import (
    ArtifactReport,
    Compared,
    Comparison,
    Conversion,
    Evaluation,
    KindOfText,
    Ladder,
    LadderPlan,
    MirrorReport,
    PlanReport,
    Pushed,
    Result,
    VerifyReport,
)
from hubquant.text import abbreviate, format_size, printable

RUNG_HEADINGS = ("preset", "format", "bpw>", "on disk>", "size>", "to run>")
ROLE_HEADINGS = ("role", "weights>", "bits/group × tensors", "size>")
COMPARED_HEADINGS = ("size>", "KL>", "99th percentile>", "perplexity>", "top-1>")
_MOST_ROWS = 60  # A mirror's report may have thousands of rows.


class _Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


def rung_cells(plan: PlanReport) -> tuple[str, ...]:
    memory = format_size(plan.run_memory.total_bytes) if plan.run_memory else ""
    size = format_size(sum(artifact.weight_bytes for artifact in plan.artifacts))  # Without what all presets share.
    return plan.label, plan.format, f"{plan.bpw:.2f}", f"{plan.disk_bpw:.2f}", size, memory


def role_rows(artifact: ArtifactReport) -> list[tuple[str, ...]]:
    return [
        (row.role, f"{row.parameters:,}", _format_schemes(row.schemes), format_size(row.weight_bytes))
        for row in artifact.roles
    ]


def compared_cells(model: Compared) -> tuple[str, ...]:
    return format_size(model.weight_bytes), *_loss_cells(model.evaluation)


def format_kl(evaluation: Evaluation | KindOfText | None) -> str:
    return f"{evaluation.kl:.4f} ± {evaluation.kl_error:.4f}" if evaluation else ""


def _loss_cells(metrics: Evaluation) -> tuple[str, ...]:
    kl_p99 = "" if metrics.kl_p99 is None else f"{metrics.kl_p99:.3f}"
    return format_kl(metrics), kl_p99, f"{metrics.perplexity:.2f}", f"{metrics.top1_agreement:.1%}"


def _format_schemes(schemes: Mapping[str, int]) -> str:
    return ", ".join(f"{scheme} × {count}" for scheme, count in schemes.items())


def as_line(result: Result) -> str:
    """Return a result's repr."""
    count = len(result.notes)
    notes = f", {count} note{'s' * (count != 1)}" if count else ""
    return printable(f"<{type(result).__name__} {_headline(result)}{notes}>").replace("\n", "?")


def _headline(result: Result) -> str:
    match result:
        case PlanReport():
            return f"{result.name}: {_plan_figures(result)}"
        case Conversion():
            kl = f", KL {result.evaluation.kl:.4f}" if result.evaluation else ""
            repo = f", published as {result.published[-1].repo}" if result.published else ""
            return f"{result.output}: {_plan_figures(result.plan)}{kl}{repo}"
        case LadderPlan() | Ladder():
            plans = result.plans if isinstance(result, LadderPlan) else [each.plan for each in result.conversions]
            failed = f", {len(result.failures)} failed" if result.failures else ""
            return f"{abbreviate(plan.title for plan in plans) or 'nothing'}{failed}"
        case VerifyReport():
            return f"{result.tensors:,} tensors, {format_size(result.weight_bytes)}, {result.compared:,} compared"
        case Evaluation():
            return f"KL {format_kl(result)} on {result.windows} × {result.seq_len} tokens"
        case Comparison():
            return f"{len(result.results)} against {result.source}"
        case MirrorReport():
            counts = ", ".join(f"{count} {status}" for status, count in result.counts.items()) or "no models"
            return f"{counts}{' (dry run)' if result.dry_run else ''}"
        case Pushed():
            return abbreviate(each.repo for each in result)
    raise NotImplementedError(type(result))


def _plan_figures(plan: PlanReport) -> str:
    variant = f"{plan.variant}, " if plan.variant else ""
    return f"{variant}{plan.bpw:.2f} bpw, {format_size(plan.weight_bytes)}, {plan.method}"


def _tables(result: Result) -> list[_Table]:
    match result:
        case PlanReport():
            roles = (_Table(ROLE_HEADINGS, role_rows(artifact)) for artifact in result.artifacts)
            return [_Table(RUNG_HEADINGS, [rung_cells(result)]), *roles]
        case LadderPlan():
            return [_Table(RUNG_HEADINGS, [rung_cells(plan) for plan in result.plans])]
        case Conversion():
            return [_conversions_table([result])]
        case Ladder():
            return [_conversions_table(result.conversions)]
        case VerifyReport():
            cells = f"{result.tensors:,}", format_size(result.weight_bytes), f"{result.compared:,}"
            return [_Table(("checksums>", "size>", "weights compared with the source>"), [cells])]
        case Evaluation():
            kinds = [(each.kind, format_kl(each), f"{each.kl_p99:.3f}", "", "") for each in result.by_kind]
            source = ("(the source)", "", "", f"{result.source_perplexity:.2f}", "")
            return [_Table(("text", *COMPARED_HEADINGS[1:]), [(result.text, *_loss_cells(result)), *kinds, source])]
        case Comparison():
            return [_Table(("model", *COMPARED_HEADINGS), [(m.model, *compared_cells(m)) for m in result.results])]
        case MirrorReport():
            # Only the first rows are shown, so the copies that need no attention go last.
            results = sorted(result.results, key=lambda each: (each.status != "failed", each.status == "up-to-date"))
            copies = [(each.status, each.source, each.repo or "", each.variant, each.reason) for each in results]
            return [_Table(("status", "source", "repo", "preset", "reason"), copies)]
        case Pushed():
            repos = [(each.url, "private" if each.private else "public", each.commit[:7]) for each in result]
            return [_Table(("repo", "visibility", "commit"), repos)]
    raise NotImplementedError(type(result))


def _conversions_table(conversions: Iterable[Conversion]) -> _Table:
    rows = [
        (
            *rung_cells(each.plan),
            format_kl(each.evaluation),
            str(each.output) if each.kept else "",
            each.published[-1].url if each.published else "",
        )
        for each in conversions
    ]
    return _Table((*RUNG_HEADINGS, "KL>", "folder", "repo"), rows)


def as_html(result: Result) -> str:
    """Return a result's tables and notes. All text is escaped, and the classes keep `$` from becoming a formula."""
    title = f"<p><b>{type(result).__name__}</b> {_escaped(_headline(result))}</p>"
    notes = "".join(f"<li>{_escaped(note)}</li>" for note in result.notes[:_MOST_ROWS])
    notes = f"<ul>{notes}</ul>{_more(result.notes)}" if notes else ""
    tables = "".join(_html_table(table) for table in _tables(result) if table.rows)
    return f'<div class="tex2jax_ignore mathjax_ignore">{title}{tables}{notes}</div>'


def _html_table(table: _Table) -> str:
    """Return a table without its empty columns."""
    columns = [number for number in range(len(table.headings)) if any(row[number] for row in table.rows)]
    sides = ["right" if heading.endswith(">") else "left" for heading in table.headings]

    def html_row(tag: str, cells: Sequence[str]) -> str:
        inner = (f'<{tag} style="text-align: {sides[n]}">{_escaped(cells[n])}</{tag}>' for n in columns)
        return f"<tr>{''.join(inner)}</tr>"

    head = html_row("th", [heading.rstrip(">") for heading in table.headings])
    body = "".join(html_row("td", row) for row in table.rows[:_MOST_ROWS])
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>{_more(table.rows)}"


def _more(items: Sequence[object]) -> str:
    return f"<p>and {len(items) - _MOST_ROWS:,} more</p>" if len(items) > _MOST_ROWS else ""


def _escaped(text: str) -> str:
    return escape(printable(text))
