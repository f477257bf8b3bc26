"""The arguments and flags, declared once for all commands."""

from typing import Annotated, Any

import typer


def _option(panel: str, metavar: str | None, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


Source = Annotated[str, typer.Argument(help="A folder, a Hub id or a huggingface.co URL.", metavar="SOURCE")]
Folder = Annotated[str, typer.Argument(help="A folder that `convert` wrote.", metavar="DIR")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Output = Annotated[
    str | None, _option("Options", "DIR", "Where to write. Default: ./<model>-<preset>-<format>.", "--output", "-o")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the model in a folder or repo that holds another.")]
Reference = Annotated[str | None, _option("Options", "SOURCE", "Compare sampled rows with this source.", "--source")]

Preset = Annotated[
    str | None,
    _option("Choices", "P", "A mean width (2.5bpw), one width (4bit, the default), mxfp4, mxfp8 or lossless."),
]
Size = Annotated[str | None, _option("Choices", "SIZE", "The best plan within this size, such as 40GB.", "--size")]
Set = Annotated[
    list[str] | None,
    _option("Choices", "PATTERN=BITS", "A width, or float, for the modules that a glob names. Repeatable.", "--set"),
]
Format = Annotated[str | None, _option("Choices", "F", "mlx, gptq or auto-round. Default: the recipe's, or mlx.")]
Recipe = Annotated[
    str | None, _option("Choices", "FILE", "Widths by module, from a recipe, a config.json, a folder or a Hub id.")
]
Export = Annotated[
    str | None, _option("Options", "DIALECT", "Print the plan as a recipe: optiq, auto-round, gptq or modules.")
]
GroupSize = Annotated[
    int | None, _option("Choices", "N", "Weights that share a scale: 32, 64 or 128. Default: 64 for mlx, else 128.")
]
Drop = Annotated[
    list[str] | None,
    _option("Choices", "WHAT", "Leave out vision, mtp, text, or tensors that a glob names. Repeatable."),
]
Revision = Annotated[str | None, _option("Choices", "R", "A branch, tag or commit of a Hub source.")]
ShardSize = Annotated[str | None, _option("Choices", "SIZE", "The size of a weight file. Default: 5GiB.")]

Push = Annotated[bool, _option("Publishing", None, "Publish the result to the Hub.", "--push")]
Repo = Annotated[str | None, _option("Publishing", "ID", "Default: <you>/<model>-<preset>-<format>.")]
Private = Annotated[bool, _option("Publishing", None, "The default if the source is private or gated.", "--private")]
Public = Annotated[bool, _option("Publishing", None, "The default otherwise.", "--public")]

Backend = Annotated[str, _option("Resources", "NAME", "auto (the default), cpu, torch or mlx.")]
Device = Annotated[str | None, _option("Resources", "D", "The backend's device, such as cuda:0.")]
Threads = Annotated[int | None, _option("Resources", "N", "Default: one for each core, and at most 8.")]
MaxMemory = Annotated[str | None, _option("Resources", "SIZE", "Use no more threads than fit in this.")]
