"""The arguments and flags of the commands, how `--help` shows them, and the checks that come before typer's.

The flags of `convert` and `plan` are built from the table in `hubquant/options.py`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter, signature
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from hubquant.errors import InputError
from hubquant.options import (
    OPTIONS,
    SWITCH,
    ConvertOptions,
    F,
    MachineOptions,
    PlanOptions,
    RungOptions,
    keyword_parameter,
    options_of,
    set_parameters,
)
from hubquant.text import flag_of

_PANELS = ("Options", "Size", "Choices", "Quality", "Card", "Publishing", "Resources")  # In the order of `--help`.


def flag(panel: str | None, metavar: str | None, help: str, *names: str) -> Any:
    """Declare a flag whose default `--help` does not show."""
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


def _table_flag(keyword: str, panel: str | None = None) -> Any:
    """Declare the flag of an option in the table, in the option's panel unless another is given."""
    option = OPTIONS[keyword]
    short_names = ["-o"] if keyword == "output" else []
    return flag(panel or option.panel, option.metavar, option.help, flag_of(keyword), *short_names)


def _keywords_by_panel(*tables: type) -> list[str]:
    """Return the keywords of the options that have a flag, in the order of `--help`."""
    panels = {keyword: _PANELS.index(option.panel) for keyword, option in options_of(*tables).items() if option.panel}
    return sorted(panels, key=lambda keyword: panels[keyword])


CONVERT = _keywords_by_panel(RungOptions, ConvertOptions)
# `plan` prints no card, so it has no flags for one.
PLAN = [keyword for keyword in _keywords_by_panel(RungOptions, PlanOptions) if OPTIONS[keyword].panel != "Card"]
MIRROR = _keywords_by_panel(MachineOptions)


def with_options(keywords: Sequence[str]) -> Callable[[F], F]:
    """Give a command the flags of these options. Their values arrive in its `**options`."""

    def decorate(command: F) -> F:
        argument, *other_flags, _ = signature(command).parameters.values()
        set_parameters(command, [argument, *map(_parameter, keywords), *other_flags])
        return command

    return decorate


def _parameter(keyword: str) -> Parameter:
    value_type = OPTIONS[keyword].value_type
    is_switch = value_type is SWITCH
    flag_type = bool if is_switch else value_type.flag_type | None
    return keyword_parameter(keyword, Annotated[flag_type, _table_flag(keyword)], is_switch)


# The arguments, and the flags that a command names one by one.
Source = Annotated[str, typer.Argument(help="A folder, a Hub id or a huggingface.co URL.", metavar="SOURCE")]
Folder = Annotated[str, typer.Argument(help="A folder that `convert` wrote.", metavar="DIR")]
Copy = Annotated[str, typer.Argument(help="A folder, a .gguf file or a repo that hubquant made.", metavar="MODEL")]
Model = Annotated[str, typer.Argument(help="A folder, a .gguf file or a repo, made by any tool.", metavar="MODEL")]
Models = Annotated[list[str], typer.Argument(help="Folders, .gguf files or repos.", metavar="MODEL...")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Revision = Annotated[str | None, _table_flag("revision", panel="Options")]

Reference = Annotated[
    str | None,
    flag("Options", "SOURCE", "The original model. Default: the Hub model that hubquant.json names.", "--source"),
]
ReferenceAdapter = Annotated[
    str | None, flag("Options", "SOURCE", "The LoRA adapter that was merged into the original model.", "--adapter")
]
Text = Annotated[
    str | None,
    flag("Options", "TEXT", "The text to measure on: a file or a Hub dataset. Default: the bundled text.", "--text"),
]
Samples = Annotated[int, typer.Option("--samples", metavar="N", help="The most windows of text to use.")]
SeqLen = Annotated[int, typer.Option("--seq-len", metavar="N", help="How many tokens a window of text has.")]
Device = Annotated[
    str | None,
    flag("Options", "NAME", "Where the model runs, such as cuda:0. Default: a GPU if there is one.", "--device"),
]
Plot = Annotated[str | None, flag("Options", "FILE", "Plot size against KL divergence in this SVG file.", "--plot")]

Repo = Annotated[
    str | None, flag("Publishing", "ID", "The repo to publish to, or org/ to choose only its owner.", "--repo")
]
Private = Annotated[bool, _table_flag("private")]
Public = Annotated[
    bool, flag("Publishing", None, "Make the repo public, even if the source is private or gated.", "--public")
]
NoEval = Annotated[bool, flag("Quality", None, "Publish without measuring the loss of quality first.", "--no-eval")]
MaxKl = Annotated[
    str | None, flag("Quality", "KL", "Do not publish a copy whose KL divergence is higher than this.", "--max-kl")
]
Force = Annotated[bool, flag("Options", None, "Replace whatever model the repo holds.", "--force")]

MirrorFile = Annotated[str, typer.Argument(help="A TOML file with the models to mirror.", metavar="CONFIG.toml")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]
Only = Annotated[str | None, typer.Option("--only", metavar="SOURCE", help="Work on this one source of the config.")]
ForceSource = Annotated[
    bool,
    typer.Option(
        "--force", help="With --only, convert the source's copies again, even if they are current, deleted or failed."
    ),
]
MaxModels = Annotated[int | None, flag("Budget", "N", "Convert or refresh at most this many sources.")]
MaxTime = Annotated[
    str | None, flag("Budget", "TIME", "After this time, such as 5h, finish the current shard and pause.")
]


class Command(TyperCommand):
    """A command whose help shows no Python types beside switches and arguments."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))


class Group(TyperGroup):
    """A group of commands whose help shows no Python types beside switches and arguments."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_types(super().get_params(ctx))


def _hide_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if parameter.param_type_name == "argument" or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None
    return parameters


def with_examples(*examples: str) -> dict[str, Any]:
    """Return the arguments of `app.command` for a command whose help ends in these examples."""
    return {"cls": Command, "epilog": "\n\n".join(["Examples:", *(f"hubquant {example}" for example in examples)])}


_USE_PRESET = "Use --preset, as in --preset 4bit or --preset 2.5bpw."
_USE_SOURCE = "Give the model without a flag, as in `hubquant convert org/model`."
_USE_OUTPUT = "Use -o for the output folder."
# Flags that users of mlx-lm, llama.cpp or AutoRound type out of habit, each with its advice.
_FLAGS_OF_OTHER_TOOLS = {
    **dict.fromkeys(("--bits", "--q-bits", "--q-mode", "--outtype", "--scheme"), _USE_PRESET),
    **dict.fromkeys(("--hf-path", "--model"), _USE_SOURCE),
    **dict.fromkeys(("--mlx-path", "--outfile", "--output-dir", "--output_dir"), _USE_OUTPUT),
    **dict.fromkeys(("-q", "--quantize"), "Leave it out: hubquant always quantizes."),
    "--q-group-size": "Use --group-size.",
    "--upload-repo": "Use --push --repo.",
    "--dry-run": "`hubquant plan` takes the same choices, and writes nothing.",
}
_ONLY_FOR_CONVERT = {flag_of(keyword) for keyword in CONVERT if keyword not in PLAN} | {"--public", "--no-eval"}
_REPEATABLE = {flag_of(keyword) for keyword, option in OPTIONS.items() if option.value_type.flag_type == list[str]}


def rewrite_for_typer(arguments: Sequence[str]) -> list[str]:
    """Remove `--debug`, and give a bare `--eval` an empty value.

    typer has no flag that may stand anywhere in the line, and no flag whose value is optional.
    """
    words = [word for word in arguments if word != "--debug"]
    return [
        "--eval=" if word == "--eval" and next_word.startswith("-") else word
        for word, next_word in pairwise([*words, "-"])
    ]


def refuse_misplaced_flags(words: Sequence[str]) -> None:
    """Raise an error with advice for a flag of another tool or command. typer would only guess at a misspelling."""
    if not words or words[0] not in ("convert", "plan"):
        return
    names = _flag_names(words)
    for name in names:
        if name in _FLAGS_OF_OTHER_TOOLS:
            raise InputError(f"hubquant has no {name}. {_FLAGS_OF_OTHER_TOOLS[name]}")
    if words[0] == "plan" and (misplaced := [name for name in names if name in _ONLY_FOR_CONVERT]):
        raise InputError(f"Only `hubquant convert` takes {', '.join(misplaced)}. Run `plan` without that.")


def repeated_flag_warnings(words: Sequence[str]) -> Iterator[str]:
    """Yield a warning for each flag that is given several times and keeps only its last value."""
    for name, count in Counter(_flag_names(words)).items():
        if count > 1 and name not in _REPEATABLE and words[0] != "plugins":
            hint = " For several, put commas between them." if name in ("--preset", "--format", "--tags") else ""
            yield f"{name} is given {count} times, and only the last counts.{hint}"


def _flag_names(words: Sequence[str]) -> list[str]:
    """Return the long names of the flags in a command line. No word after `--` is a flag."""
    if "--" in words:
        words = words[: words.index("--")]
    names = (word.partition("=")[0] for word in words if word.startswith("-"))
    return ["--output" if name == "-o" else name for name in names]
