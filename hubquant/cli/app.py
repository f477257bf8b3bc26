"""The commands. Each one calls a function of the Python API, and prints its result.

A command's docstring is its help text. `display` is imported late, because `--help` needs none of the result classes.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any

import typer

import hubquant
from hubquant.calibration.batching import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.cli import flags, plugin_commands
from hubquant.cli.flags import Group, with_examples, with_options
from hubquant.cli.terminal import print_json
from hubquant.errors import InputError
from hubquant.terminal_progress import TerminalProgress

app = typer.Typer(
    name="hubquant",
    cls=Group,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(plugin_commands.app, name="plugins")


class RungsFailed(Exception):
    """Some rungs of a ladder failed. The printed result already names them, so only the exit status is left to set."""

    def __init__(self, exit_status: int) -> None:
        super().__init__(exit_status)
        self.exit_status = exit_status


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hubquant {version('hubquant')}")
        raise typer.Exit


@app.callback()
def root(
    debug: Annotated[bool, typer.Option("--debug", help="Print the traceback of an error.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Turn a Hugging Face model into a mixed-precision quantized one, verify it, write its card and publish it."""


@app.command(
    **with_examples(
        "convert org/model --preset 4bit",
        "convert org/model --fit 16GB --context 32k --method best",
        "convert org/model --preset 3bpw,4bit,6bit --format mlx,gguf --push",
    )
)
@with_options(flags.CONVERT)
def convert(
    source: flags.Source,
    *,
    no_eval: flags.NoEval = False,
    public: flags.Public = False,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Quantize a model, verify it, write its card and, with --push, publish it."""
    if no_eval and (options["eval"] is not None or options["max_kl"] is not None):
        raise InputError("--no-eval measures nothing, and --eval and --max-kl need a measurement. Leave one out.")
    if no_eval or options["eval"] == "":  # A bare --eval arrives as "".
        options["eval"] = not no_eval
    options["private"] = _resolve_private(options["private"], public)
    result = hubquant.convert(source, progress=TerminalProgress(), **options)
    _print_result(result, as_json)
    _raise_for_failed_rungs(result)


@app.command(**with_examples("plan org/model --preset 2.5bpw", "plan org/model --preset 3bit,4bit --format mlx,gguf"))
@with_options(flags.PLAN)
def plan(source: flags.Source, *, as_json: flags.Json = False, **options: Any) -> None:
    """Show the size and bit widths that convert would give, and the memory and disk that it needs."""
    progress = TerminalProgress()
    report = hubquant.plan(source, progress=progress, **options)
    if isinstance(report, hubquant.PlanReport) and (options["export"] or as_json):
        for note in [note for note in report.notes if note not in progress.warned]:
            progress.warn(note)
        print_json(report.exported or report.to_dict())
    else:
        _print_result(report, as_json, progress.warned)
    _raise_for_failed_rungs(report)


@app.command(**with_examples("verify model-4bit-mlx --source org/model", "verify you/model-GGUF:Q4_K_M"))
def verify(
    folder: flags.Copy,
    source: flags.Reference = None,
    adapter: flags.ReferenceAdapter = None,
    as_json: flags.Json = False,
) -> None:
    """Check that a converted model is complete and undamaged."""
    progress = TerminalProgress()
    report = hubquant.verify(folder, source=source, adapter=adapter, progress=progress)
    _print_result(report, as_json, progress.warned)


@app.command("eval", **with_examples("eval model-4bit-mlx", "eval other/model-GGUF:Q4_K_M --source org/model"))
def evaluate(
    folder: flags.Model,
    source: flags.Reference = None,
    adapter: flags.ReferenceAdapter = None,
    text: flags.Text = None,
    samples: flags.Samples = EVALUATED_WINDOWS,
    seq_len: flags.SeqLen = SEQ_LEN,
    device: flags.Device = None,
    as_json: flags.Json = False,
) -> None:
    """Measure how much quality a quantized model has lost. If hubquant made the folder, update its card."""
    progress = TerminalProgress()
    result = hubquant.evaluate(
        folder,
        source=source,
        adapter=adapter,
        text=text,
        samples=samples,
        seq_len=seq_len,
        device=device,
        progress=progress,
    )
    _print_result(result, as_json, progress.warned)


@app.command(**with_examples("compare model-4bit-mlx other/model-4bit --source org/model"))
def compare(
    models: flags.Models,
    source: flags.Reference = None,
    adapter: flags.ReferenceAdapter = None,
    text: flags.Text = None,
    samples: flags.Samples = EVALUATED_WINDOWS,
    seq_len: flags.SeqLen = SEQ_LEN,
    device: flags.Device = None,
    plot: flags.Plot = None,
    as_json: flags.Json = False,
) -> None:
    """Compare the size and quality of several quantized copies of one model, made by any tool."""
    result = hubquant.compare(
        models,
        source=source,
        adapter=adapter,
        text=text,
        samples=samples,
        seq_len=seq_len,
        device=device,
        plot=plot,
        progress=TerminalProgress(),
    )
    _print_result(result, as_json)


@app.command(**with_examples("push model-4bit-mlx --repo org/ --private"))
def push(
    folder: flags.Folder,
    repo: flags.Repo = None,
    private: flags.Private = False,
    public: flags.Public = False,
    force: flags.Force = False,
    source: flags.Reference = None,
    adapter: flags.ReferenceAdapter = None,
    max_kl: flags.MaxKl = None,
    no_eval: flags.NoEval = False,
    as_json: flags.Json = False,
) -> None:
    """Verify a converted folder, measure its quality if that is not known yet, and publish it to the Hub."""
    if no_eval and max_kl is not None:
        raise InputError("--no-eval measures nothing, and --max-kl needs a measurement. Leave one out.")
    repos = hubquant.push(
        folder,
        repo=repo,
        private=_resolve_private(private, public),
        force=force,
        eval=False if no_eval else None,
        max_kl=max_kl,
        source=source,
        adapter=adapter,
        progress=TerminalProgress(),
    )
    _print_result(repos, as_json)


@app.command(**with_examples("mirror mirror.toml --dry-run", "mirror mirror.toml --max-time 5h"))
@with_options(flags.MIRROR)
def mirror(
    config: flags.MirrorFile,
    *,
    dry_run: flags.DryRun = False,
    only: flags.Only = None,
    force: flags.ForceSource = False,
    as_json: flags.Json = False,
    max_models: flags.MaxModels = None,
    max_time: flags.MaxTime = None,
    **options: Any,
) -> None:
    """Keep quantized copies of Hub models up to date. Run this on a schedule."""
    given = {keyword: value for keyword, value in options.items() if value is not None}
    report = hubquant.mirror(
        config,
        dry_run=dry_run,
        only=only,
        force=force,
        max_models=max_models,
        max_time=max_time,
        progress=TerminalProgress(),
        **given,
    )
    _print_result(report, as_json)
    if not report.ok:
        raise typer.Exit(1)  # An error would print a second JSON object after the report.


def _resolve_private(private: bool, public: bool) -> bool | None:
    """Return the keyword `private` for the two flags. It is None if neither flag is given."""
    if private and public:
        raise InputError("--private and --public contradict each other. Give only one.")
    return private if private or public else None


def _print_result(result: Any, as_json: bool, warned: Collection[str] = ()) -> None:
    """Print a result. People are not shown again the notes of which they were `warned` during the run."""
    if as_json:
        print_json(result.to_dict())
    else:
        from hubquant.cli.display import print_result

        print_result(replace(result, notes=[note for note in result.notes if note not in warned]) if warned else result)


def _raise_for_failed_rungs(result: object) -> None:
    if isinstance(result, hubquant.Ladder | hubquant.LadderPlan) and result.failures:
        raise RungsFailed(min(failure.status for failure in result.failures))
