"""The table of the options of `plan` and `convert`.

Each option is one field of a TypedDict below. The field's name and type give the Python keyword, and its `Option`
gives the flag (see `cli/flags.py`), the key in a mirror's config (see `mirroring/config.py`) and the help text.

To add an option:

1. Add a field here.
2. Check the value in `check_options` (`pipeline/checked_options.py`), which runs before the source is opened.
3. If the option changes the output's bytes, record it, so that another value makes a ladder or the mirror convert
   again. Add a field to `_Choices` in `records/manifest.py`, and fill it in `PlannedConversion._settings`
   (`pipeline/planned.py`) and `_mirror_record` (`mirroring/wanted.py`).
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict, TypeVar, get_args

from hubquant.progress import Progress

Location = str | os.PathLike[str]
Count = NewType("Count", int)  # A whole number above 0.
F = TypeVar("F", bound=Callable[..., Any])


class ValueType(NamedTuple):
    """How an option's value is written after a flag, and in a mirror's TOML file."""

    flag_type: Any
    toml_type: Any
    expected: str  # Completes the error "`key` must be ..." for a wrong value in the TOML file.


TEXT = ValueType(str, str, "one line of text, in quotes")
SWITCH = ValueType(bool, bool, "true or false, without quotes")
COUNT = ValueType(int, Count, "a whole number above 0, without quotes")
SIZE = ValueType(str, str, 'a size in quotes, such as "40GB"')


class Option(NamedTuple):
    """An option's flag, mirror key and help text."""

    panel: str | None  # The flag's section in `--help`. None means that only Python has the option.
    metavar: str | None
    value_type: ValueType
    help: str
    mirror: Literal["all", "model"] | None = None  # The mirror entries that have the key: all, or [[model]] only.


# The formatter would put each argument on a line of its own, and double the table's length.
# fmt: off
class RungOptions(TypedDict, total=False):
    """The options in which the rungs of a ladder differ."""

    preset: Annotated[str | None, Option(
        "Size", "P", TEXT,
        help="Mean bits per weight (2.5bpw), one bit width (4bit, the default), or a format's preset, such as mxfp4, "
        "fp8 or Q4_K_M. "
        "Several, with commas, make a ladder.",
    )]
    format: Annotated[str | None, Option(
        "Size", "F", TEXT, mirror="all",
        help="mlx, gguf, gptq, auto-round or compressed-tensors. Several, with commas, make a ladder. Default: the "
        "recipe's, or the only one that has the preset, or mlx.",
    )]


class SharedOptions(TypedDict, total=False):
    """The options that all rungs of a ladder share."""

    size: Annotated[str | int | float | None, Option(
        "Size", "SIZE", SIZE, mirror="all", help="The best plan within this size, such as 40GB.",
    )]
    fit: Annotated[str | int | float | None, Option(
        "Size", "SIZE", SIZE, mirror="all",
        help="The best plan that runs on a machine with this much memory, such as 16GB.",
    )]
    context: Annotated[str | int | None, Option(
        "Size", "N", ValueType(str, str | Count, 'a number of tokens, such as 4096 or "32k"'), mirror="all",
        help="The tokens for which the memory to run the model is counted, such as 32k. Default: 8k.",
    )]

    recipe: Annotated[Location | None, Option(
        "Choices", "FILE", TEXT, mirror="all",
        help="Take each module's bits from a recipe, a config.json, a folder or a Hub id.",
    )]
    set: Annotated[Iterable[str] | Mapping[str, int | str] | None, Option(
        "Choices", "RULE", ValueType(list[str], list[str], 'a list such as ["*.down_proj=6"]'), mirror="all",
        help="PATTERN=BITS gives the modules that a glob names a bit width, a GGUF type or float. Repeatable.",
    )]
    group_size: Annotated[int | str | None, Option(
        "Choices", "N", ValueType(int, int, COUNT.expected), mirror="all",
        help="Weights that share a scale: 32, 64 or 128. Default: 64 for mlx, else up to 128.",
    )]
    dtype: Annotated[str | None, Option(
        "Choices", "T", TEXT, mirror="all",
        help="bfloat16 or float16, for scales and what is not packed. Default: the source's.",
    )]
    drop: Annotated[Iterable[str] | None, Option(
        "Choices", "WHAT", ValueType(list[str], list[str], 'a list such as ["vision"]'), mirror="all",
        help="Leave out vision, mtp, text, or tensors that a glob names. Repeatable.",
    )]
    shard_size: Annotated[str | int | float | None, Option(
        "Choices", "SIZE", SIZE, mirror="all", help="The size of a weight file. Default: 5GiB, or 50GB for gguf.",
    )]
    name: Annotated[str | None, Option(
        "Choices", "NAME", TEXT, mirror="model",
        help="The model's name, in folders, files and repos. Default: the source's.",
    )]
    label: Annotated[str | None, Option(
        "Choices", "NAME", TEXT, mirror="all",
        help="A name for a mix of your own, in files, folders and repos. Default: the preset's.",
    )]
    chat_template: Annotated[Location | None, Option(
        "Choices", "FILE", TEXT, mirror="all",
        help="A Jinja file that takes the place of the source's chat template, in later runs too. A finished copy is "
        "mended without being converted again. `source` goes back to the source's.",
    )]
    accept_differences: Annotated[bool, Option(
        "Choices", None, SWITCH, mirror="all",
        help="Convert although the format's runtime would compute something else than the source does.",
    )]
    no_adapter: Annotated[bool, Option(
        "Choices", None, SWITCH, mirror="all",
        help="Take the source's whole weights as they are, although an adapter lies beside them.",
    )]

    method: Annotated[str | None, Option(
        "Quality", "M", TEXT, mirror="all",
        help="auto, rtn, imatrix, gptq, autoround, best or a plugin's. Default: the recipe's, or auto, which "
        "calibrates briefly where that pays.",
    )]
    measure: Annotated[bool, Option(
        "Quality", None, SWITCH, mirror="all", help="Choose each module's bits by measurement, in the same size.",
    )]
    calibration: Annotated[Location | Sequence[str] | None, Option(
        "Quality", "TEXT", TEXT, mirror="all",
        help="A text or JSON Lines file, a Hub dataset or, in Python, a list. Default: the bundled text.",
    )]
    imatrix: Annotated[Location | None, Option(
        "Quality", "FILE", TEXT, mirror="all",
        help="Round by llama.cpp's importance matrix, without running the model: a .gguf or .dat file, or a Hub repo "
        "that has one.",
    )]
    samples: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all",
        help="Windows of text. Default: 128 to calibrate, 32 to evaluate, and a few for auto.",
    )]
    seq_len: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all", help="Tokens in a window. Default: 512.",
    )]
    iters: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all", help="autoround's steps for each layer. Default: 200.",
    )]
    batch_size: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all", help="Samples in one of autoround's steps. Default: 8.",
    )]

    base_model: Annotated[str | None, Option(
        "Card", "ID", TEXT, mirror="model", help="The Hub model that a local source was made from.",
    )]
    license: Annotated[str | None, Option(
        "Card", "ID", TEXT, mirror="all",
        help="The Hub's id of the licence, such as apache-2.0. Default: the source's.",
    )]
    tags: Annotated[str | Iterable[str] | None, Option(
        "Card", "A,B", ValueType(str, list[str], 'a list such as ["chat"]'), mirror="all",
        help="More tags for the card, with commas between them.",
    )]
    card_template: Annotated[Location | None, Option(
        "Card", "FILE", TEXT, mirror="all",
        help="A Markdown file for the card. {{ card }} in it stands for hubquant's own.",
    )]


class Options(RungOptions, SharedOptions, total=False):
    """The options that decide what one conversion writes."""


class SourceOptions(TypedDict, total=False):
    """The options that say which weights to open."""

    adapter: Annotated[Location | None, Option(
        "Choices", "SOURCE", TEXT, mirror="model",
        help="A LoRA adapter to merge. An adapter given as the source brings its base.",
    )]
    revision: Annotated[str | None, Option(
        "Choices", "R", TEXT, mirror="model", help="A branch, tag or commit of a Hub source.",
    )]


class MachineOptions(TypedDict, total=False):
    """The options that say which hardware to use. `mirror` takes them too."""

    backend: Annotated[str | None, Option(
        "Resources", "NAME", TEXT, help="The kernels that round plainly: auto (the default), cpu, torch or mlx.",
    )]
    device: Annotated[str | None, Option(
        "Resources", "D", TEXT, help="Where the model runs, such as cuda:0. The torch and mlx backends use it too.",
    )]
    threads: Annotated[int | None, Option(
        "Resources", "N", COUNT, help="Default: one for each core, of which at most 8 run the model.",
    )]
    max_memory: Annotated[str | int | None, Option(
        "Resources", "SIZE", SIZE, help="Use no more memory to convert.",
    )]
    max_disk: Annotated[str | int | None, Option(
        "Resources", "SIZE", SIZE,
        help="Use no more disk. In a push, shards then go up as they finish and are not kept.",
    )]
    ray: Annotated[str | None, Option(
        "Resources", "ADDRESS", TEXT, help="Spread the work over the Ray cluster at this address.",
    )]


class CallOptions(TypedDict, total=False):
    """The options that have no flag. `pipeline/entry_point.py` handles them."""

    progress: Annotated[Progress | bool | None, Option(
        None, None, TEXT, help="True to show steps and warnings, or a `hubquant.Progress` that hears of them.",
    )]
    token: Annotated[str | bool | None, Option(
        None, None, TEXT, help="The Hugging Face token for this call, or False for none. Default: your saved one.",
    )]


class ConvertOptions(SharedOptions, SourceOptions, MachineOptions, CallOptions, total=False):
    """The keyword arguments of `convert`, apart from `preset` and `format`."""

    output: Annotated[Location | None, Option(
        "Options", "DIR", TEXT,
        help="The folder to write, or the parent of a ladder's folders. Default: a new one here.",
    )]
    force: Annotated[bool, Option(
        "Options", None, SWITCH, help="Replace the model in a folder or repo that holds another.",
    )]
    max_kl: Annotated[float | str | None, Option(
        "Quality", "X", ValueType(str, float, "a number above 0, without quotes"), mirror="all",
        help="Publish nothing that measures a higher KL divergence. Without a size or preset: find the smallest "
        "output under it.",
    )]
    eval: Annotated[bool | Location | Sequence[str] | None, Option(
        "Quality", "[TEXT]", ValueType(str, bool | str, "true, or a text's file or dataset in quotes"), mirror="all",
        help="Measure the loss in full, on this text or the bundled one, and put it on the card. Without it, a push "
        "measures a few windows.",
    )]
    push: Annotated[bool, Option(
        "Publishing", None, SWITCH, help="Publish the result to the Hub.",
    )]
    repo: Annotated[str | None, Option(
        "Publishing", "ID", TEXT,
        help="The repo, or org/ for the usual name there. A ladder adds preset and format to it. Default: the "
        "folder's usual name, in your account.",
    )]
    private: Annotated[bool | None, Option(
        "Publishing", None, SWITCH,
        help="Make the repo private. That is the default if the source is private or gated.",
    )]
    stream: Annotated[bool, Option(
        "Resources", None, SWITCH, help="Read a Hub source by range, and store none of it.",
    )]


class PlanOptions(SharedOptions, SourceOptions, CallOptions, total=False):
    """The keyword arguments of `plan`, apart from `preset` and `format`."""

    export: Annotated[str | None, Option(
        "Options", "DIALECT", TEXT,
        help="Give the plan as a recipe: optiq, modules, gptq, auto-round or compressed-tensors.",
    )]
# fmt: on


def options_of(*tables: type) -> dict[str, Option]:
    """Return the options that the given TypedDicts declare, by keyword."""
    return {name: field.__metadata__[0] for table in tables for name, field in table.__annotations__.items()}


OPTIONS = options_of(RungOptions, ConvertOptions, PlanOptions)


def document_options(function: F) -> F:
    """List the options behind `**options: Unpack[...]` in the function's signature and docstring, for `help()`."""
    source, *keywords, kwargs = inspect.signature(function).parameters.values()
    (table,) = get_args(kwargs.annotation)
    for name, field in table.__annotations__.items():
        keywords.append(keyword_parameter(name, field.__origin__, is_switch=field.__origin__ is bool))
    set_parameters(function, [source, *keywords])
    lines = "".join(f"\n    {keyword.name}: {OPTIONS[keyword.name].help}" for keyword in keywords)
    function.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n    source: A folder, a Hub id or a Hub URL.{lines}"
    return function


def keyword_parameter(name: str, annotation: Any, is_switch: bool) -> Parameter:
    """Return the parameter for an option. A switch defaults to False, and any other option to None."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=False if is_switch else None, annotation=annotation)


def set_parameters(function: Callable[..., Any], parameters: Sequence[Parameter]) -> None:
    """Replace the parameters that `help()` and typer see, because neither looks inside `**kwargs`."""
    vars(function)["__signature__"] = inspect.signature(function).replace(parameters=parameters)
