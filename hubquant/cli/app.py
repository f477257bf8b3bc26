"""The commands, and how their failures end the process."""

import errno
import os
import signal
import sys
import threading
import traceback
from dataclasses import asdict
from itertools import pairwise
from typing import Annotated, Any, NoReturn

import typer

import hubquant
from hubquant.cli import display, mirror, plugins
from hubquant.cli import options as opt
from hubquant.cli.progress import TerminalProgress
from hubquant.cli.streams import guarded_streams
from hubquant.errors import HubquantError, InputError
from hubquant.running.sizes import EVALUATED_WINDOWS, SEQ_LEN
from hubquant.text import printable

app = typer.Typer(
    name="hubquant",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(plugins.app, name="plugins")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hubquant {version('hubquant')}")
        raise typer.Exit


@app.callback()
def root(
    debug: Annotated[bool, typer.Option("--debug", help="Add the traceback to an error.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Turn a Hugging Face model into a mixed-precision quantized one, verify it, write its card and publish it."""


@app.command()
@opt.passing(opt.CHOICES | opt.CONVERT)
def convert(
    source: opt.Source,
    evaluation: opt.Eval = None,
    private: opt.Private = False,
    public: opt.Public = False,
    as_json: opt.Json = False,
    **flags: Any,
) -> None:
    """Quantize a model, verify it, write its card and, with --push, publish it."""
    flags |= {"eval": evaluation or evaluation is not None, "private": _visibility(private, public)}
    result = hubquant.convert(source, progress=TerminalProgress(), **flags)
    display.as_json(result.to_dict()) if as_json else display.conversion(result)


@app.command()
@opt.passing(opt.CHOICES)
def plan(source: opt.Source, export: opt.Export = None, as_json: opt.Json = False, **flags: Any) -> None:
    """Show what convert would write, and what it needs. Reads headers only, unless it must --measure."""
    report = hubquant.plan(source, export=export, progress=TerminalProgress(), **flags)
    if not (export or as_json):
        return display.plan(report)
    for note in report.notes:
        TerminalProgress().warn(note)
    display.as_json(report.exported or report.to_dict())


@app.command()
def verify(
    folder: opt.Folder, source: opt.Reference = None, adapter: opt.ReferenceAdapter = None, as_json: opt.Json = False
) -> None:
    """Check that a converted folder is whole and unchanged."""
    report = hubquant.verify(folder, source=source, adapter=adapter, progress=TerminalProgress())
    display.as_json(report.to_dict()) if as_json else display.verification(report)


@app.command("eval")
def evaluate(
    folder: opt.Folder,
    source: opt.Reference = None,
    adapter: opt.ReferenceAdapter = None,
    text: opt.Text = None,
    samples: opt.Windows = EVALUATED_WINDOWS,
    seq_len: opt.WindowLength = SEQ_LEN,
    device: opt.Device = None,
    as_json: opt.Json = False,
) -> None:
    """Measure how far a converted folder is from its source, and put the figures on its card."""
    result = hubquant.evaluate(
        folder,
        source=source,
        adapter=adapter,
        text=text,
        samples=samples,
        seq_len=seq_len,
        device=device,
        progress=TerminalProgress(),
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


app.command()(mirror.mirror)


def _visibility(private: bool, public: bool) -> bool | None:
    if private and public:
        raise InputError("--private and --public contradict each other. Give only one.")
    return private if private or public else None


def run() -> None:
    with guarded_streams() as output:
        try:
            _run(sys.argv[1:])
        except SystemExit as exit:
            if not output.failure:
                raise
            if not isinstance(output.failure, BrokenPipeError):  # A reader such as `head` has seen enough.
                TerminalProgress().error(f"Standard output could not be written ({output.failure.strerror}).")
            sys.exit(exit.code or 1)


def _run(arguments: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a stopped job cleans up too.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would fill a log.
    try:
        app(_for_typer(arguments), prog_name="hubquant")
    except SystemExit as exit:
        if exit.code == 130:  # typer turns Ctrl-C into this.
            _fail("Interrupted. Run the same command again: it goes on from what is finished.", 130, arguments)
        if exit.code == 2 and "--json" in arguments:  # It has printed its own message.
            display.as_json({"ok": False, "error": "The command line is wrong: see standard error."})
        raise
    except HubquantError as error:
        _fail(str(error), error.exit_status, arguments)
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(
                f"The disk is full{place}. Free some space and run the same command again.",
                2,
                arguments,
            )
        cause = os.strerror(error.errno) if error.errno else str(error)
        _fail(f"{cause}{place}.", 2 if error.filename else 1, arguments)
    except Exception as error:
        _fail(
            f"Unexpected {error!r}. Please report it, with the output of the same command with --debug.", 1, arguments
        )


def _for_typer(arguments: list[str]) -> list[str]:
    """Rewrites the arguments, because typer has no flag that may stand anywhere, and no optional value."""
    words = [word for word in arguments if word != "--debug"]
    return [
        "--eval=" if word == "--eval" and after.startswith("-") else word for word, after in pairwise([*words, "-"])
    ]


def _fail(message: str, status: int, arguments: list[str]) -> NoReturn:
    if "--debug" in arguments:
        print(printable(traceback.format_exc()), file=sys.stderr)
    TerminalProgress().error(message)
    if "--json" in arguments:
        display.as_json({"ok": False, "error": message})
    if status == 130 and any(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate()):
        os._exit(status)  # Python would first wait for the uploads that the Hub's client has begun.
    sys.exit(status)
