"""Several models side by side, for people."""

from collections.abc import Iterable, Sequence

from hubquant.cli.display import line, published, table
from hubquant.records.comparison import Comparison
from hubquant.records.ladders import Failure, Ladder, LadderPlan
from hubquant.records.reports import Evaluation, PlanReport
from hubquant.text import format_duration, format_size

_HEADINGS = ("preset", "format", "bpw>", "on disk>", "size>", "to run>")


def ladder_plan(result: LadderPlan) -> None:
    plans, source = result.plans, result.plans[0].source
    line(f"{source.full_title} ({plans[0].model_type}, {format_size(plans[0].source_bytes)})\n", "bold")
    table(_HEADINGS, map(_cells, plans))
    line("")
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        rungs = [f"{plan.label} in {plan.format}" for plan in plans if note in plan.notes]
        line(f"warning: {note}" if len(rungs) == len(plans) else f"warning ({', '.join(rungs)}): {note}", "yellow")
    if memory := plans[0].run_memory:
        line(f"To run  the weights, the KV cache for {memory.context:,} tokens, and a fifth as headroom")
    line(f"Method  {plans[0].method}")
    line(f"Memory  at least {format_size(max(plan.memory_bytes for plan in plans))} to convert")
    line(f"Disk    {format_size(sum(plan.disk_bytes for plan in plans))}")


def ladder(result: Ladder) -> None:
    conversions = result.conversions
    earlier = sum(each.reused for each in conversions)
    line(f"\nMade {len(conversions) - earlier} in {format_duration(result.seconds)}", "bold green")
    if earlier:
        line(f"Earlier runs had made {earlier} more.")
    if any(each.evaluation for each in conversions):
        table((*_HEADINGS, "KL>"), ((*_cells(each.plan), _kl(each.evaluation)) for each in conversions))
    elif conversions:
        table(_HEADINGS, (_cells(each.plan) for each in conversions))
    line("")
    for folder in dict.fromkeys(each.output for each in conversions if each.kept):
        line(f"Verified {folder}")
    published({repo.repo: repo for each in conversions for repo in each.published}.values())
    for address in result.collections:
        line(f"Collection {address}")
    _notes((f"{each.plan.label} in {each.plan.format}", each.evaluation) for each in conversions)
    _failures(result.failures)


def comparison(result: Comparison) -> None:
    results, first = sorted(result.results, key=lambda each: each.weight_bytes), result.results[0].evaluation
    line(f"Against {result.source}, on {first.windows} × {first.seq_len} tokens of {first.text}:\n", "bold")
    rows = []
    for number, each in enumerate(results, 1):
        line(f"{number}  {each.model}")  # In the table, a long name would be broken.
        figures = each.evaluation
        ends = f"{figures.kl_p99:.3f}", f"{figures.perplexity:.2f}", f"{figures.top1_agreement:.1%}"
        rows.append((str(number), format_size(each.weight_bytes), _kl(figures), *ends))
    line("")
    table(("", "size>", "KL>", "99th percentile>", "perplexity>", "top-1>"), rows)
    line(f"\nThe source's perplexity is {first.source_perplexity:.2f}.")
    _notes((each.model, each.evaluation) for each in results)


def _cells(plan: PlanReport) -> tuple[str, ...]:
    memory = format_size(plan.run_memory.total_bytes) if plan.run_memory else ""
    return plan.label, plan.format, f"{plan.bpw:.2f}", f"{plan.disk_bpw:.2f}", format_size(plan.weight_bytes), memory


def _kl(evaluation: Evaluation | None) -> str:
    return f"{evaluation.kl:.4f} ± {evaluation.kl_error:.4f}" if evaluation else ""


def _notes(evaluations: Iterable[tuple[str, Evaluation | None]]) -> None:
    for title, evaluation in evaluations:
        for note in evaluation.notes if evaluation else ():
            line(f"{title}: {note}", "yellow")


def _failures(failures: Sequence[Failure]) -> None:
    for failure in failures:
        line(f"Failed: {failure.title}. {failure.error}", "red")
