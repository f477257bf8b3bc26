"""The table of the options of `plan` and `convert`.

Each option is one field of a TypedDict below. The field's name and type give the Python keyword, and its `Option`
gives the flag (see `cli/flags.py`), the key in a mirror's config (see `mirroring/config.py`) and the help text.

To add an option:

1. Add a field here.
2. Check the value in `check_options` (`pipeline/checked_options.py`), which runs before the source is opened.
3. If the option changes the output's bytes, record it, so that another value makes a ladder or the mirror convert
   again. Add a field to `_Choices` in `records/manifest.py`, and fill it in `PlannedConversion._settings`
   (`pipeline/planned.py`) and `_mirror_record` (`mirroring/wanted.py`).
4. Run `make reference`, which adds the option to the manual.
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
        "Size", "NAME", TEXT,
        help="The size: one bit width (4bit), a mean in bits per weight (2.5bpw), or a format's own preset (Q4_K_M, "
        "fp8, mxfp4). List several with commas. Default: 4bit, or Q4_K_M for gguf.",
    )]
    format: Annotated[str | None, Option(
        "Size", "NAME", TEXT, mirror="all",
        help="mlx, gguf, gptq, auto-round or compressed-tensors. List several with commas. Default: mlx, unless the "
        "recipe or the preset belongs to another format.",
    )]


class SharedOptions(TypedDict, total=False):
    """The options that all rungs of a ladder share."""

    size: Annotated[str | int | float | None, Option(
        "Size", "SIZE", SIZE, mirror="all", help="Use as many bits as fit in weight files of this size, such as 40GB.",
    )]
    fit: Annotated[str | int | float | None, Option(
        "Size", "SIZE", SIZE, mirror="all",
        help="Use as many bits as still run on a machine with this much memory, such as 16GB.",
    )]
    context: Annotated[str | int | None, Option(
        "Size", "N", ValueType(str, str | Count, 'a number of tokens, such as 4096 or "32k"'), mirror="all",
        help="The context length for --fit and for the estimate of memory, such as 32k. Default: 8k.",
    )]

    recipe: Annotated[Location | None, Option(
        "Choices", "FILE", TEXT, mirror="all",
        help="Copy each module's bit width from a recipe file, a config.json, a model's folder or a Hub id.",
    )]
    set: Annotated[Iterable[str] | Mapping[str, int | str] | None, Option(
        "Choices", "RULE", ValueType(list[str], list[str], 'a list such as ["*.down_proj=6"]'), mirror="all",
        help="Give the modules that match a glob a bit width, a GGUF type or float, as in '*.down_proj=6'. "
        "Repeatable.",
    )]
    group_size: Annotated[int | str | None, Option(
        "Choices", "N", ValueType(int, int, COUNT.expected), mirror="all",
        help="How many weights share a scale: 32, 64 or 128. Default: 64 for mlx, and up to 128 for the formats that "
        "vLLM loads.",
    )]
    dtype: Annotated[str | None, Option(
        "Choices", "TYPE", TEXT, mirror="all",
        help="bfloat16 or float16, for the scales and the tensors that stay float. Default: the source's type.",
    )]
    drop: Annotated[Iterable[str] | None, Option(
        "Choices", "WHAT", ValueType(list[str], list[str], 'a list such as ["vision"]'), mirror="all",
        help="Leave out a part (vision, mtp or text), or the tensors that match a glob. Repeatable.",
    )]
    shard_size: Annotated[str | int | float | None, Option(
        "Choices", "SIZE", SIZE, mirror="all",
        help="Split the weights into files of this size. Default: 5GiB, or 50GB for gguf.",
    )]
    name: Annotated[str | None, Option(
        "Choices", "NAME", TEXT, mirror="model",
        help="The model's name in folders, files and repos. Default: the source's name.",
    )]
    label: Annotated[str | None, Option(
        "Choices", "NAME", TEXT, mirror="all",
        help="A name for your own mix of bit widths, in folders, files and repos. Default: the preset's name.",
    )]
    chat_template: Annotated[Location | None, Option(
        "Choices", "FILE", TEXT, mirror="all",
        help="Replace the source's chat template with this Jinja file, in later runs too. A finished copy keeps its "
        "weights. The word `source` restores the source's template.",
    )]
    accept_differences: Annotated[bool, Option(
        "Choices", None, SWITCH, mirror="all",
        help="Convert even if the format's runtime would not compute what the source does.",
    )]
    no_adapter: Annotated[bool, Option(
        "Choices", None, SWITCH, mirror="all", help="Ignore a LoRA adapter that lies beside the source's weights.",
    )]

    method: Annotated[str | None, Option(
        "Quality", "NAME", TEXT, mirror="all",
        help="How to round: auto, rtn, imatrix, gptq, autoround, best, or a plugin's method. Default: the recipe's "
        "method, or else auto, which calibrates on a short text.",
    )]
    measure: Annotated[bool, Option(
        "Quality", None, SWITCH, mirror="all",
        help="Measure how sensitive each module is, and choose its bit width by that. The output gets no larger.",
    )]
    calibration: Annotated[Location | Sequence[str] | None, Option(
        "Quality", "TEXT", TEXT, mirror="all",
        help="The text to calibrate on: a text, JSON Lines or Parquet file, a Hub dataset or, in Python, a list. "
        "Default: the bundled text.",
    )]
    imatrix: Annotated[Location | None, Option(
        "Quality", "FILE", TEXT, mirror="all",
        help="Round by an importance matrix from llama.cpp, without running the model. Give a .gguf or .dat file, or "
        "a Hub repo that has one.",
    )]
    samples: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all",
        help="How many windows of text to use. Default: 128 to calibrate, and 32 to evaluate. auto uses fewer.",
    )]
    seq_len: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all",
        help="How many tokens a window of text has. Default: 512. auto uses fewer.",
    )]
    iters: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all", help="How many steps autoround takes for each layer. Default: 200.",
    )]
    batch_size: Annotated[int | str | None, Option(
        "Quality", "N", COUNT, mirror="all", help="How many windows go into each step of autoround. Default: 8.",
    )]

    base_model: Annotated[str | None, Option(
        "Card", "ID", TEXT, mirror="model", help="The Hub model that a local source was made from, such as org/model.",
    )]
    license: Annotated[str | None, Option(
        "Card", "ID", TEXT, mirror="all",
        help="The licence, by its id on the Hub, such as apache-2.0. Default: the source's licence.",
    )]
    tags: Annotated[str | Iterable[str] | None, Option(
        "Card", "A,B", ValueType(str, list[str], 'a list such as ["chat"]'), mirror="all",
        help="More tags for the model card, with commas between them.",
    )]
    card_template: Annotated[Location | None, Option(
        "Card", "FILE", TEXT, mirror="all",
        help="A Markdown template for the model card. In it, {{ card }} stands for the text that hubquant would "
        "write.",
    )]


class Options(RungOptions, SharedOptions, total=False):
    """The options that decide what one conversion writes."""


class SourceOptions(TypedDict, total=False):
    """The options that say which weights to open."""

    adapter: Annotated[Location | None, Option(
        "Choices", "SOURCE", TEXT, mirror="model",
        help="Merge this LoRA adapter into the source. You can also give an adapter as the source.",
    )]
    revision: Annotated[str | None, Option(
        "Choices", "REV", TEXT, mirror="model", help="A branch, tag or commit of a Hub source. Default: main.",
    )]


class MachineOptions(TypedDict, total=False):
    """The options that say which hardware to use. `mirror` takes them too."""

    backend: Annotated[str | None, Option(
        "Resources", "NAME", TEXT,
        help="The kernels for plain rounding: cpu, torch or mlx. Default: auto, which means cpu.",
    )]
    device: Annotated[str | None, Option(
        "Resources", "NAME", TEXT,
        help="Where the model runs to calibrate and evaluate, such as cuda:0. The torch and mlx backends work there "
        "too. Default: a GPU if there is one.",
    )]
    threads: Annotated[int | None, Option(
        "Resources", "N", COUNT,
        help="How many threads to use. Default: one for each core, but at most 8 to run the model.",
    )]
    max_memory: Annotated[str | int | None, Option(
        "Resources", "SIZE", SIZE, help="The most memory that the conversion may use, such as 8GB.",
    )]
    max_disk: Annotated[str | int | None, Option(
        "Resources", "SIZE", SIZE,
        help="The most disk space to use, such as 40GB. When publishing, each shard is then uploaded and deleted as "
        "soon as it is finished.",
    )]
    ray: Annotated[str | None, Option(
        "Resources", "ADDRESS", TEXT, help="Spread the work over the Ray cluster at this address.",
    )]


class CallOptions(TypedDict, total=False):
    """The options that have no flag. `pipeline/commands/entry_point.py` handles them."""

    progress: Annotated[Progress | bool | None, Option(
        None, None, TEXT, help="True to print steps and warnings, or a `hubquant.Progress` that receives them.",
    )]
    token: Annotated[str | bool | None, Option(
        None, None, TEXT, help="The Hugging Face token for this call, or False for none. Default: your saved one.",
    )]


class ConvertOptions(SharedOptions, SourceOptions, MachineOptions, CallOptions, total=False):
    """The keyword arguments of `convert`, apart from `preset` and `format`."""

    output: Annotated[Location | None, Option(
        "Options", "DIR", TEXT,
        help="The output folder. With several presets or formats, the parent of their folders. Default: a new folder "
        "in the current one.",
    )]
    force: Annotated[bool, Option(
        "Options", None, SWITCH,
        help="Convert again even if the copy is current, and replace whatever model the folder or repo holds.",
    )]
    max_kl: Annotated[float | str | None, Option(
        "Quality", "KL", ValueType(str, float, "a number above 0, without quotes"), mirror="all",
        help="Do not publish a copy whose KL divergence is higher than this. Without a preset, size or recipe, find "
        "the smallest copy within this limit.",
    )]
    eval: Annotated[bool | Location | Sequence[str] | None, Option(
        "Quality", "[TEXT]", ValueType(str, bool | str, "true, or a text's file or dataset in quotes"), mirror="all",
        help="Measure the loss of quality in full, on this text or the bundled one, and put the figures on the card. "
        "Without this flag, --push measures on a short text.",
    )]
    push: Annotated[bool, Option(
        "Publishing", None, SWITCH, help="Publish the result to the Hugging Face Hub.",
    )]
    repo: Annotated[str | None, Option(
        "Publishing", "ID", TEXT,
        help="The repo to publish to, or org/ to choose only its owner. With several presets or formats, each is "
        "added to the name. Default: your account, and the model's name with its preset and format.",
    )]
    private: Annotated[bool | None, Option(
        "Publishing", None, SWITCH,
        help="Make the repo private. This is the default if the source is private or gated.",
    )]
    stream: Annotated[bool, Option(
        "Resources", None, SWITCH, help="Read a Hub source over the network, without storing it on the disk.",
    )]


class PlanOptions(SharedOptions, SourceOptions, CallOptions, total=False):
    """The keyword arguments of `plan`, apart from `preset` and `format`."""

    export: Annotated[str | None, Option(
        "Options", "DIALECT", TEXT,
        help="Print the plan as a recipe: optiq, modules, gptq, auto-round or compressed-tensors.",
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
