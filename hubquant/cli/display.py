"""The results of the commands, printed for people. `--json` prints the results' fields instead."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rich.text import Text

from hubquant.cli.terminal import print_line, print_table
from hubquant.records.results import (
    RANKING_TASK,
    ArtifactReport,
    Comparison,
    Conversion,
    Evaluation,
    Ladder,
    LadderPlan,
    Mirrored,
    MirrorReport,
    PlanReport,
    Published,
    Pushed,
    VerifyReport,
)
from hubquant.records.summaries import (
    COMPARED_HEADINGS,
    ROLE_HEADINGS,
    RUNG_HEADINGS,
    compared_cells,
    format_kl,
    role_rows,
    rung_cells,
)
from hubquant.terminal_progress import make_console
from hubquant.text import abbreviate, format_duration, format_size, group_notes, printable

_MAX_LISTED_FILES = 30  # `--json` lists every file.
_BITS_STYLES = {
    "2": "red",
    "3": "yellow",
    "4": "green",
    "5": "cyan",
    "6": "blue",
    "7": "bright_blue",
    "8": "magenta",
    "·": "dim",
}
_MIRROR_COLUMNS = 80  # The summary is read in mails and logs, whose width is not known.
_MIRROR_URGENCY = {"up-to-date": 0, "skipped": 1, "held-back": 3, "orphaned": 3, "failed": 4}  # Any other has 2.
_MIRROR_STYLES = {
    "converted": "green",
    "refreshed": "green",
    "skipped": "dim",
    "held-back": "yellow",
    "orphaned": "yellow",
    "failed": "red",
}


def print_result(result: object) -> None:
    """Print the result of any command."""
    match result:
        case PlanReport():
            print_plan(result)
        case Conversion():
            print_conversion(result)
        case VerifyReport():
            print_verification(result)
        case Evaluation():
            print_evaluation(result)
        case LadderPlan():
            print_ladder_plan(result)
        case Ladder():
            print_ladder(result)
        case Comparison():
            print_comparison(result)
        case Pushed():
            print_published(result)
        case MirrorReport():
            print_mirror_report(result)


def print_plan(report: PlanReport) -> None:
    """Print what a conversion would write, and the memory and disk that it needs."""
    console, source = make_console(), report.source
    commit = f" at {source.commit[:7]}" if source.commit else ""
    adapter = f" with {source.adapter.title}" if source.adapter else ""
    output = f"{report.name}/{next(iter(report.artifacts[0].shards))}" if report.variant else report.name
    print_line(
        f"{source.title}{commit}{adapter} ({report.model_type}, {format_size(report.source_bytes)}) → {output}", "bold"
    )
    for artifact in report.artifacts:
        print_line(f"\n{_artifact_title(artifact)}: {_artifact_summary(artifact)}\n", "bold")
        print_table(ROLE_HEADINGS, role_rows(artifact))
        print_line("\nBits by layer (one column for each layer; f: float, ·: not in that layer)")
        for row in artifact.bit_map:
            console.print(_coloured_bit_row(printable(row)))
    print_line()
    _print_companions(report)
    for note in report.notes:
        print_line(f"warning: {note}", "yellow")
    _print_omissions(report)
    files = sum(len(artifact.shards) for artifact in report.artifacts) + len(report.companions)
    _print_figure("Output", f"{report.weight_bytes:,} bytes of weights in {files} {'files' if files > 1 else 'file'}")
    _print_figure("Method", report.method)
    if memory := report.run_memory:
        cache = f"{format_size(memory.cache_bytes)} of KV cache for {memory.context:,} tokens"
        _print_figure("Memory to run", f"{format_size(memory.total_bytes)}, with {cache}")
    _print_needs([report])
    _print_figure("Least --max-disk", f"{format_size(report.min_disk_bytes)}, for a push that keeps no local copy")


def _print_needs(plans: Sequence[PlanReport]) -> None:
    """Print the memory and disk that converting these plans of one source takes."""
    memory = format_size(max(plan.memory_bytes for plan in plans))
    if on_gpu := max(plan.device_memory_bytes or 0 for plan in plans):
        memory = f"{memory} on a CPU, or {format_size(on_gpu)} on a GPU in addition to what CUDA itself takes"
    _print_figure("Memory to convert", f"at least {memory}" if on_gpu or len(plans) > 1 else f"up to {memory}")
    disk = format_size(sum(plan.disk_bytes for plan in plans))
    if download := max(plan.download_bytes for plan in plans):
        disk += f", and {format_size(download)} for the source unless it is streamed"
    _print_figure("Disk to convert", disk)


def _print_figure(label: str, text: str) -> None:
    print_line(f"{label:<19}{text}")


def print_conversion(result: Conversion) -> None:
    """Print what a conversion wrote, and the commands to try next."""
    folder = str(result.output) if result.kept else result.published[-1].repo
    verb = "Refreshed" if result.refreshed else "Kept" if result.reused else "Wrote"
    print_line(f"\n{verb} {folder} in {result.seconds:.1f} s", "bold green")
    for artifact in result.plan.artifacts:
        print_line(f"{_artifact_title(artifact)}: {_artifact_summary(artifact)}")
    _print_companions(result.plan)
    print_line(f"Method: {result.plan.method}")
    _print_omissions(result.plan)
    print_verification(result.verification)
    if result.evaluation:
        print_evaluation(result.evaluation)
    print_published(result.published)
    _print_next_steps(result, folder)


def _print_next_steps(result: Conversion, folder: str) -> None:
    from hubquant_cards import generate_command

    # The model comes first, and the drafter last. Only a drafter has a `folder`, and either may be missing.
    first, last = result.plan.artifacts[0], result.plan.artifacts[-1]
    print_line("\nNext:", "bold")
    if result.plan.source.is_embedding_model:
        print_line("  The card shows how to compute embeddings.")
    elif result.plan.variant and result.plan.source.metadata.get("pipeline_tag") == RANKING_TASK:
        print_line("  The card shows how to run this reranker.")
    elif first.runtimes and not first.folder:
        model, *flags = _model_arguments(result, folder)
        command = generate_command(first.runtimes[0], model, *flags, trust_remote_code=result.plan.trust_remote_code)
        print_line(f"  {command}")
        if (projector := result.plan.companions.get("vision")) and result.kept:  # From a repo, llama.cpp fetches it.
            print_line(
                f"  {shlex.join(['llama-server', '-m', model, '--mmproj', str(result.output / projector.file)])}"
            )
    if last.runtimes and last.folder:
        model = "MAIN_MODEL" if first.folder else folder
        drafter = str(result.output / last.folder) if result.kept else result.published[0].repo
        print_line(f"  {generate_command(last.runtimes[0], model, '--draft-model', drafter)}")
    if not result.published:
        print_line(f"  hubquant push {shlex.quote(folder)}")


def _model_arguments(result: Conversion, folder: str) -> list[str]:
    """Return what to pass a runtime as its model: the folder or repo, or one variant in it."""
    if not result.plan.variant:
        return [folder]
    first_file = next(iter(result.plan.artifacts[0].shards))
    # A tag could find another file of the repo, as `:F16` finds BF16.
    return [str(result.output / first_file)] if result.kept else [folder, "-hff", first_file]


def print_verification(report: VerifyReport) -> None:
    """Print what was checked, and what was not."""
    compared = f", and samples of {report.compared:,} weight tensors match the source" if report.compared else ""
    print_line(f"Verified: all {report.tensors:,} checksums are right{compared}.")
    for note in report.notes:
        print_line(note, "yellow")


def print_evaluation(result: Evaluation) -> None:
    """Print the KL divergence, the perplexity and the top-1 agreement."""
    print_line(f"Measured on {result.windows} × {result.seq_len} tokens of {result.text} (± one standard error):")
    print_line(f"  KL divergence    {result.kl:.4f} ± {result.kl_error:.4f} (99th percentile: {result.kl_p99:.3f})")
    for kind in result.by_kind:
        print_line(f"    {kind.kind:<17}{kind.kl:.4f} ± {kind.kl_error:.4f} (99th percentile: {kind.kl_p99:.3f})")
    print_line(
        f"  Perplexity       {result.perplexity:.2f} ± {result.perplexity_error:.2f} "
        f"(source: {result.source_perplexity:.2f} ± {result.source_perplexity_error:.2f})"
    )
    print_line(f"  Top-1 agreement  {result.top1_agreement:.1%} ± {result.top1_agreement_error:.1%}")
    for note in result.notes:
        print_line(note, "yellow")


def print_published(repos: Iterable[Published]) -> None:
    for repo in repos:
        print_line(f"Published {repo.url} ({'private' if repo.private else 'public'}, commit {repo.commit[:7]})")


def _print_companions(*reports: PlanReport) -> None:
    for part, companion in dict.fromkeys(each for report in reports for each in report.companions.items()):
        title = "Vision projector" if part == "vision" else "Drafter"
        print_line(f"{title}: {companion.file}, {format_size(companion.size)}, which all presets share")


def _artifact_title(artifact: ArtifactReport) -> str:
    return f"Drafter ({artifact.folder}/)" if artifact.folder else "Model"


def _artifact_summary(artifact: ArtifactReport) -> str:
    remarks = dict.fromkeys(artifact.untested_runtimes, " (not tested, but its source code supports this)")
    for name, split in artifact.largest_splits.items():
        remarks[name] = f" (split over up to {split} GPUs)" if split > 1 else " (not split over GPUs)"
    runtimes = [name + remarks.get(name, "") for name in artifact.runtimes]
    return (
        f"{artifact.bpw:.3f} bits per weight ({artifact.disk_bpw:.3f} on disk), {format_size(artifact.weight_bytes)}, "
        f"for {' or '.join(runtimes) or 'no known runtime'}"
    )


def _print_omissions(report: PlanReport) -> None:
    """Print the runtimes that cannot run the output, and the tensors and files that it leaves out."""
    for runtime, reason in report.artifacts[0].unfit_runtimes.items():
        print_line(f"{runtime} cannot run this: {reason}.")
    for reason, names in report.dropped.items():
        print_line(f"Dropped ({reason}): {abbreviate(names, 2)}")
    if report.left_out:
        print_line(f"Not copied: {abbreviate(report.left_out, _MAX_LISTED_FILES)}")


def _coloured_bit_row(row: str) -> Text:
    """Colour each cell in a row of the bit map by its bits. A ruler row, whose name ends in `*`, is made bold."""
    text = Text(row)
    if "*" in row:
        text.stylize("bold")
        return text
    for position in range(row.rindex(" ") + 1, len(row)):
        text.stylize(_BITS_STYLES.get(row[position], ""), position, position + 1)
    return text


def print_ladder_plan(result: LadderPlan) -> None:
    """Print a row for each planned rung, and what the whole ladder needs."""
    plans, source = result.plans, result.plans[0].source
    print_line(f"{source.full_title} ({plans[0].model_type}, {format_size(plans[0].source_bytes)})\n", "bold")
    print_table(RUNG_HEADINGS, map(rung_cells, plans))
    print_line()
    _print_companions(*plans)
    for rungs, note in group_notes([(plan.title, plan.notes) for plan in plans]):
        print_line(f"warning ({rungs}): {note}" if rungs else f"warning: {note}", "yellow")
    _print_figure("Method", ", ".join(dict.fromkeys(plan.method for plan in plans)))
    if memory := plans[0].run_memory:
        _print_figure("Memory to run", f'in the column "to run", with the KV cache for {memory.context:,} tokens')
    _print_needs(plans)


def print_ladder(result: Ladder) -> None:
    """Print a row for each converted rung, the folders and repos, and the failures."""
    conversions = result.conversions
    reused, refreshed = sum(each.reused for each in conversions), sum(each.refreshed for each in conversions)
    counts = {"converted": len(conversions) - reused, "refreshed": refreshed, "already finished": reused - refreshed}
    summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count) or "nothing converted"
    print_line(f"\nDone in {format_duration(result.seconds)}: {summary}", "bold green")
    if any(conversion.evaluation for conversion in conversions):
        rows = ((*rung_cells(conversion.plan), format_kl(conversion.evaluation)) for conversion in conversions)
        print_table((*RUNG_HEADINGS, "KL>"), rows)
    elif conversions:
        print_table(RUNG_HEADINGS, (rung_cells(conversion.plan) for conversion in conversions))
    print_line()
    _print_companions(*(conversion.plan for conversion in conversions))
    for folder in dict.fromkeys(conversion.output for conversion in conversions if conversion.kept):
        print_line(f"Verified {folder}")
    last_commits = {repo.repo: repo for conversion in conversions for repo in conversion.published}
    print_published(last_commits.values())
    for url in result.collections:
        print_line(f"Collection {url}")
    for conversion in conversions:
        _print_evaluation_notes(conversion.plan.title, conversion.evaluation)
    for failure in result.failures:
        print_line(f"Failed: {failure.title}. {failure.error}", "red")


def print_comparison(result: Comparison) -> None:
    """Print the size and loss of each model, smallest first."""
    models = sorted(result.results, key=lambda model: model.weight_bytes)
    first = result.results[0].evaluation
    print_line(f"Against {result.source}, on {first.windows} × {first.seq_len} tokens of {first.text}:\n", "bold")
    for number, model in enumerate(models, 1):
        print_line(f"{number}  {model.model}")  # In the table, a long name would be broken.
    print_line()
    print_table(("", *COMPARED_HEADINGS), ((str(n), *compared_cells(model)) for n, model in enumerate(models, 1)))
    print_line(f"\nThe source's perplexity is {first.source_perplexity:.2f}.")
    for model in models:
        _print_evaluation_notes(model.model, model.evaluation)


def _print_evaluation_notes(title: str, evaluation: Evaluation | None) -> None:
    for note in evaluation.notes if evaluation else ():
        print_line(f"{title}: {note}", "yellow")


def print_mirror_report(report: MirrorReport) -> None:
    """Print each source's copies and reasons, and then the totals. The sources that need attention come last.

    `print_table` is not used, because it wraps long names. People search logs for the names in this report.
    """
    by_source: dict[str, list[Mirrored]] = defaultdict(list)
    for result in report.results:
        by_source[result.source].append(result)
    for results in sorted(by_source.values(), key=_urgency):
        commit = next((f" at {result.commit[:7]}" for result in results if result.commit), "")
        print_line(f"{results[0].source}{commit}", "bold")
        for reason in dict.fromkeys(result.reason for result in results):
            for result in (result for result in results if result.reason == reason):
                _print_mirrored(result)
            _print_wrapped(" ".join(reason.split()), "    ")
    print_line()
    downloaded, stored = format_size(report.download_bytes), format_size(report.stored_bytes)
    if report.dry_run:
        print_line(f"{downloaded} to download. All copies would then take {stored}.")
    else:
        print_line(f"All copies take {stored}.")
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items()) or "No models"
    ending = " Nothing was written." if report.dry_run else ""
    _print_wrapped(f"{counts}, in {format_duration(report.seconds)}.{ending}", "", "bold" if report.ok else "bold red")


def _urgency(results: Iterable[Mirrored]) -> int:
    return max(_MIRROR_URGENCY.get(result.status, 2) for result in results)


def _print_mirrored(result: Mirrored) -> None:
    """Print a copy's row. Its figures get a line of their own if the name leaves no room."""
    row, style = f"  {result.status:<14}{result.title}", _MIRROR_STYLES.get(result.status, "")
    figures = f"  {format_size(result.size)}" if result.size else ""
    figures += "" if result.kl is None else f"  KL {result.kl:.4f}"
    separator = f"\n{'':<14}" if figures and len(row + figures) > _MIRROR_COLUMNS else ""
    print_line(f"{row}{separator}{figures}".rstrip(), style)


def _print_wrapped(text: str, indent: str, style: str = "") -> None:
    width = _MIRROR_COLUMNS - len(indent)
    for line in textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False):
        print_line(indent + line, style)
