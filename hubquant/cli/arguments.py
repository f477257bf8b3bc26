"""Looks over the words of a command line before typer does."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from hubquant.cli.options import CONVERT, PLAN
from hubquant.errors import InputError
from hubquant.text import flag_of

_PRESET = "Use --preset, as in --preset 4bit or --preset 2.5bpw."
_SOURCE = "Give the model without a flag, as in `hubquant convert org/model`."
_OUTPUT = "Use -o for the output folder."
# What people type who know mlx-lm, llama.cpp or AutoRound.
_OF_OTHER_TOOLS = {
    **dict.fromkeys(("--bits", "--q-bits", "--q-mode", "--outtype", "--scheme"), _PRESET),
    **dict.fromkeys(("--hf-path", "--model"), _SOURCE),
    **dict.fromkeys(("--mlx-path", "--outfile", "--output-dir", "--output_dir"), _OUTPUT),
    **dict.fromkeys(("-q", "--quantize"), "Leave it out: hubquant always quantizes."),
    "--q-group-size": "Use --group-size.",
    "--upload-repo": "Use --push --repo.",
    "--dry-run": "`hubquant plan` takes the same choices, and writes nothing.",
}
_ONLY_FOR_CONVERT = {*map(flag_of, CONVERT.keys() - PLAN.keys()), "--eval", "--private", "--public"}
_REPEATABLE = ("--set", "--drop")


def for_typer(arguments: Sequence[str]) -> list[str]:
    """Rewrites the arguments, because typer has no flag that may stand anywhere, and no optional value."""
    words = [word for word in arguments if word != "--debug"]
    return [
        "--eval=" if word == "--eval" and after.startswith("-") else word for word, after in pairwise([*words, "-"])
    ]


def refuse_misplaced_flags(words: Sequence[str]) -> None:
    """Names the remedy for flags of which typer would only guess the spelling."""
    if not words or words[0] not in ("convert", "plan"):
        return
    for flag in _flags(words):
        if flag in _OF_OTHER_TOOLS:
            raise InputError(f"hubquant has no {flag}. {_OF_OTHER_TOOLS[flag]}")
    if words[0] == "plan" and (misplaced := [flag for flag in _flags(words) if flag in _ONLY_FOR_CONVERT]):
        raise InputError(f"Only `hubquant convert` takes {', '.join(misplaced)}. Run `plan` without that.")


def repeated_flag_notes(words: Sequence[str]) -> Iterator[str]:
    for flag, count in Counter(_flags(words)).items():
        if count > 1 and flag not in _REPEATABLE and words[0] != "plugins":
            hint = " For several, put commas between them." if flag in ("--preset", "--format", "--tags") else ""
            yield f"{flag} is given {count} times, and only the last counts.{hint}"


def _flags(words: Sequence[str]) -> list[str]:
    before_the_end = words[: words.index("--")] if "--" in words else words
    flags = (word.partition("=")[0] for word in before_the_end if word.startswith("-"))
    return ["--output" if flag == "-o" else flag for flag in flags]
