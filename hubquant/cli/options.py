"""The arguments and flags, declared once for all commands."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from typing import Annotated, Any

import typer


def _option(panel: str, metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


Source = Annotated[str, typer.Argument(help="A folder, a Hub id or a huggingface.co URL.", metavar="SOURCE")]
Folder = Annotated[str, typer.Argument(help="A folder that `convert` wrote.", metavar="DIR")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Output = Annotated[
    str | None,
    _option(
        "Options", "DIR", "Where to write. Default: ./<model>-<preset>-<format>, or ./<model>-GGUF.", "--output", "-o"
    ),
]
Force = Annotated[bool, typer.Option("--force", help="Replace the model in a folder or repo that holds another.")]
Reference = Annotated[str | None, _option("Options", "SOURCE", "The model that the folder was made from.", "--source")]
ReferenceAdapter = Annotated[
    str | None, _option("Options", "SOURCE", "The adapter that was merged into it.", "--adapter")
]

Preset = Annotated[
    str | None,
    _option(
        "Choices",
        "P",
        "A mean width (2.5bpw), one width (4bit, the default), or the format's own: mxfp4, mxfp8 or lossless in mlx; "
        "fp8, fp8-block, nvfp4 or mxfp4 in compressed-tensors; Q4_K_M (its default), Q8_0 or bf16 in gguf.",
    ),
]
Size = Annotated[str | None, _option("Choices", "SIZE", "The best plan within this size, such as 40GB.", "--size")]
Set = Annotated[
    list[str] | None,
    _option(
        "Choices",
        "PATTERN=BITS",
        "A width, a GGUF type or float, for the modules that a glob names. Repeatable.",
        "--set",
    ),
]
Format = Annotated[
    str | None,
    _option("Choices", "F", "mlx, gptq, auto-round, compressed-tensors or gguf. Default: the recipe's, or mlx."),
]
Recipe = Annotated[
    str | None, _option("Choices", "FILE", "Widths by module, from a recipe, a config.json, a folder or a Hub id.")
]
Export = Annotated[
    str | None,
    _option(
        "Options", "DIALECT", "Print the plan as a recipe: optiq, modules, gptq, auto-round or compressed-tensors."
    ),
]
GroupSize = Annotated[
    int | None, _option("Choices", "N", "Weights that share a scale: 32, 64 or 128. Default: 64 for mlx, else 128.")
]
Dtype = Annotated[
    str | None,
    _option("Choices", "T", "bfloat16 or float16, for scales and what is not packed. Default: the source's."),
]
Drop = Annotated[
    list[str] | None,
    _option("Choices", "WHAT", "Leave out vision, mtp, text, or tensors that a glob names. Repeatable."),
]
Adapter = Annotated[
    str | None, _option("Choices", "SOURCE", "A LoRA adapter to merge. An adapter given as SOURCE brings its base.")
]
Revision = Annotated[str | None, _option("Choices", "R", "A branch, tag or commit of a Hub source.")]
ShardSize = Annotated[
    str | None, _option("Choices", "SIZE", "The size of a weight file. Default: 5GiB, or 50GB for gguf.")
]

Method = Annotated[
    str | None,
    _option("Quality", "M", "rtn, imatrix, gptq, autoround, best or a plugin's. Default: the recipe's, or rtn."),
]
Measure = Annotated[
    bool, _option("Quality", None, "Choose widths by their measured cost, in the same bytes.", "--measure")
]
Calibration = Annotated[
    str | None, _option("Quality", "TEXT", "A text or JSON Lines file, or a Hub dataset. Default: the bundled text.")
]
Samples = Annotated[int | None, _option("Quality", "N", "Calibration samples. Default: 128.")]
SeqLen = Annotated[int | None, _option("Quality", "N", "Tokens in a sample. Default: 512.")]
Iters = Annotated[int | None, _option("Quality", "N", "autoround's steps for each layer. Default: 200.")]
BatchSize = Annotated[int | None, _option("Quality", "N", "Samples in one of autoround's steps. Default: 8.")]
Eval = Annotated[str | None, _option("Quality", "[TEXT]", "Measure the loss, and put it on the card.", "--eval")]
Text = Annotated[
    str | None,
    _option("Options", "TEXT", "A text or JSON Lines file, or a Hub dataset. Default: the bundled text.", "--text"),
]
Windows = Annotated[int, typer.Option("--samples", metavar="N", help="The most windows of text to use.")]
WindowLength = Annotated[int, typer.Option("--seq-len", metavar="N", help="Tokens in a window.")]

Push = Annotated[bool, _option("Publishing", None, "Publish the result to the Hub.", "--push")]
Repo = Annotated[
    str | None, _option("Publishing", "ID", "Default: <you>/<model>-<preset>-<format>, or <you>/<model>-GGUF.")
]
Private = Annotated[bool, _option("Publishing", None, "The default if the source is private or gated.", "--private")]
Public = Annotated[bool, _option("Publishing", None, "Without either flag, the Hub's default applies.", "--public")]

Backend = Annotated[str, _option("Resources", "NAME", "auto (the default), cpu, torch or mlx.")]
Device = Annotated[
    str | None,
    _option("Resources", "D", "Where the model runs, such as cuda:0. The torch and mlx backends use it too."),
]
Threads = Annotated[int | None, _option("Resources", "N", "Default: one for each core, and at most 8.")]
MaxMemory = Annotated[str | None, _option("Resources", "SIZE", "Use no more threads than fit in this.")]
MaxDisk = Annotated[
    str | None,
    _option("Resources", "SIZE", "Use no more disk. With --push, shards go up as they finish and are not kept."),
]
Stream = Annotated[bool, _option("Resources", None, "Read a Hub source by range, and store none of it.", "--stream")]
Ray = Annotated[str | None, _option("Resources", "ADDRESS", "Spread the work over a Ray cluster.", "--ray")]

# Flags that go to the Python function of the same name as they are, each with its default.
CHOICES = {
    "preset": (Preset, None),
    "size": (Size, None),
    "recipe": (Recipe, None),
    "set": (Set, None),
    "format": (Format, None),
    "group_size": (GroupSize, None),
    "dtype": (Dtype, None),
    "drop": (Drop, None),
    "adapter": (Adapter, None),
    "revision": (Revision, None),
    "shard_size": (ShardSize, None),
    "method": (Method, None),
    "measure": (Measure, False),
    "calibration": (Calibration, None),
    "samples": (Samples, None),
    "seq_len": (SeqLen, None),
    "iters": (Iters, None),
    "batch_size": (BatchSize, None),
}
CONVERT = {
    "output": (Output, None),
    "push": (Push, False),
    "repo": (Repo, None),
    "force": (Force, False),
    "backend": (Backend, "auto"),
    "device": (Device, None),
    "threads": (Threads, None),
    "max_memory": (MaxMemory, None),
    "max_disk": (MaxDisk, None),
    "stream": (Stream, False),
    "ray": (Ray, None),
}


def passing(flags: Mapping[str, tuple[Any, Any]]) -> Callable[[Any], Any]:
    """Shows typer these flags in the place of a command's `**flags`."""

    def decorate(command: Any) -> Any:
        source, *own, _ = signature(command).parameters.values()
        added = (Parameter(name, source.kind, default=value, annotation=kind) for name, (kind, value) in flags.items())
        command.__signature__ = signature(command).replace(parameters=[source, *added, *own])
        return command

    return decorate
