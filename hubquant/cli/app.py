"""The commands, and how their failures end the process."""

import errno
import os
import signal
import sys
import traceback
from dataclasses import asdict
from itertools import pairwise
from typing import Annotated, NoReturn

import typer

import hubquant
from hubquant.cli import display, plugins
from hubquant.cli import options as opt
from hubquant.cli.progress import TerminalProgress
from hubquant.errors import HubquantError, InputError
from hubquant.values.method import EVALUATED_WINDOWS, Method

app = typer.Typer(
    name="hubquant",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(plugins.app, name="plugins")


@app.callback()
def root(debug: Annotated[bool, typer.Option("--debug", help="Add the traceback to an error.")] = False) -> None:
    """Turn a Hugging Face model into a mixed-precision quantized one, verify it, write its card and publish it."""


@app.command()
def convert(
    source: opt.Source,
    preset: opt.Preset = None,
    size: opt.Size = None,
    recipe: opt.Recipe = None,
    overrides: opt.Set = None,
    format: opt.Format = None,
    group_size: opt.GroupSize = None,
    drop: opt.Drop = None,
    revision: opt.Revision = None,
    shard_size: opt.ShardSize = None,
    method: opt.Method = None,
    measure: opt.Measure = False,
    calibration: opt.Calibration = None,
    samples: opt.Samples = None,
    seq_len: opt.SeqLen = None,
    iters: opt.Iters = None,
    batch_size: opt.BatchSize = None,
    evaluation: opt.Eval = None,
    output: opt.Output = None,
    push: opt.Push = False,
    repo: opt.Repo = None,
    private: opt.Private = False,
    public: opt.Public = False,
    force: opt.Force = False,
    as_json: opt.Json = False,
    backend: opt.Backend = "auto",
    device: opt.Device = None,
    threads: opt.Threads = None,
    max_memory: opt.MaxMemory = None,
) -> None:
    """Quantize a model, verify it, write its card and, with --push, publish it."""
    result = hubquant.convert(
        source,
        preset=preset,
        size=size,
        recipe=recipe,
        set=overrides,
        format=format,
        group_size=group_size,
        drop=drop,
        revision=revision,
        shard_size=shard_size,
        method=method,
        measure=measure,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        iters=iters,
        batch_size=batch_size,
        eval=evaluation or evaluation is not None,
        output=output,
        push=push,
        repo=repo,
        private=_visibility(private, public),
        force=force,
        backend=backend,
        device=device,
        threads=threads,
        max_memory=max_memory,
        progress=TerminalProgress(),
    )
    display.as_json(result.to_dict()) if as_json else display.conversion(result)


@app.command()
def plan(
    source: opt.Source,
    preset: opt.Preset = None,
    size: opt.Size = None,
    recipe: opt.Recipe = None,
    overrides: opt.Set = None,
    format: opt.Format = None,
    group_size: opt.GroupSize = None,
    drop: opt.Drop = None,
    revision: opt.Revision = None,
    shard_size: opt.ShardSize = None,
    method: opt.Method = None,
    measure: opt.Measure = False,
    calibration: opt.Calibration = None,
    samples: opt.Samples = None,
    seq_len: opt.SeqLen = None,
    iters: opt.Iters = None,
    batch_size: opt.BatchSize = None,
    export: opt.Export = None,
    as_json: opt.Json = False,
) -> None:
    """Show what convert would write, and what it needs. Reads headers only, unless it must --measure."""
    report = hubquant.plan(
        source,
        preset=preset,
        size=size,
        recipe=recipe,
        set=overrides,
        format=format,
        group_size=group_size,
        drop=drop,
        revision=revision,
        shard_size=shard_size,
        method=method,
        measure=measure,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        iters=iters,
        batch_size=batch_size,
        export=export,
        progress=TerminalProgress(),
    )
    if not (export or as_json):
        return display.plan(report)
    for note in report.notes:
        TerminalProgress().warn(note)
    display.as_json(report.exported or report.to_dict())


@app.command()
def verify(folder: opt.Folder, source: opt.Reference = None, as_json: opt.Json = False) -> None:
    """Check that a converted folder is whole and unchanged."""
    report = hubquant.verify(folder, source=source, progress=TerminalProgress())
    display.as_json(report.to_dict()) if as_json else display.verification(report)


@app.command("eval")
def evaluate(
    folder: opt.Folder,
    source: opt.Reference = None,
    text: opt.Text = None,
    samples: opt.Windows = EVALUATED_WINDOWS,
    seq_len: opt.WindowLength = Method.seq_len,
    device: opt.Device = None,
    as_json: opt.Json = False,
) -> None:
    """Measure how far a converted folder is from its source, and put the figures on its card."""
    result = hubquant.evaluate(
        folder, source=source, text=text, samples=samples, seq_len=seq_len, device=device, progress=TerminalProgress()
    )
    display.as_json(result.to_dict()) if as_json else display.evaluation(result)


@app.command()
def push(
    folder: opt.Folder,
    repo: opt.Repo = None,
    private: opt.Private = False,
    public: opt.Public = False,
    force: opt.Force = False,
    as_json: opt.Json = False,
) -> None:
    """Publish a converted folder, and its drafter, to the Hub."""
    visibility = _visibility(private, public)
    published = hubquant.push(folder, repo=repo, private=visibility, force=force, progress=TerminalProgress())
    display.as_json({"published": [asdict(each) for each in published]}) if as_json else display.published(published)


def _visibility(private: bool, public: bool) -> bool | None:
    if private and public:
        raise InputError("--private and --public contradict each other. Give only one.")
    return private if private or public else None


def main() -> None:
    arguments = sys.argv[1:]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a stopped job cleans up too.
    try:
        app(_for_typer(arguments), prog_name="hubquant")
    except SystemExit as exit:
        if exit.code == 130:  # typer turns Ctrl-C into this.
            _fail("Interrupted. Nothing was left half written; run the command again.", 130, arguments)
        if exit.code and "--json" in arguments:  # It has printed its own message.
            display.as_json({"ok": False, "error": "The command line is wrong: see standard error."})
        raise
    except HubquantError as error:
        _fail(str(error), error.exit_status, arguments)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(f"The disk is full{place}. Free some space, or choose another disk with -o.", 2, arguments)
        cause = os.strerror(error.errno) if error.errno else str(error)
        _fail(f"{cause}{place}.", 2 if error.filename else 1, arguments)
    except Exception as error:
        _fail(
            f"Unexpected {error!r}. Please report it, with the output of the same command with --debug.", 1, arguments
        )


def _for_typer(arguments: list[str]) -> list[str]:
    """It knows neither a flag that may stand anywhere, nor one whose value is optional."""
    words = [word for word in arguments if word != "--debug"]
    return [
        "--eval=" if word == "--eval" and after.startswith("-") else word for word, after in pairwise([*words, "-"])
    ]


def _fail(message: str, status: int, arguments: list[str]) -> NoReturn:
    if "--debug" in arguments:
        traceback.print_exc()
    TerminalProgress().error(message)
    if "--json" in arguments:
        display.as_json({"ok": False, "error": message})
    sys.exit(status)
