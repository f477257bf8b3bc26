"""The command line of the benchmarks that calibrate: which parts to run, and on what texts."""

import argparse
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import hubquant


@dataclass(frozen=True)
class Texts:
    """Files of plain text, which is the only form that hubquant and all the peers read alike."""

    calibration: Path
    evaluation: Path


def read_arguments(description: str, parts: Collection[str], scratch: Path) -> tuple[list[str], Texts]:
    """Returns the parts to run and the texts. A bundled text that stands in for a flag is written into `scratch`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    for purpose, tokens in (("calibration", 32 * 512), ("evaluation", 4 * 512)):
        about = f"UTF-8 text of at least {tokens:,} tokens; by default, hubquant's bundled {purpose} text"
        parser.add_argument(f"--{purpose}", type=_existing_file, metavar="FILE", help=about)
    arguments = parser.parse_args()
    for name in arguments.parts:
        if name not in parts:
            parser.error(f"there is no part called {name}. Choose from {', '.join(parts)}.")
    calibration = arguments.calibration or _write_bundled("calibration", scratch)
    evaluation = arguments.evaluation or _write_bundled("evaluation", scratch)
    return arguments.parts or list(parts), Texts(calibration, evaluation)


def _existing_file(name: str) -> Path:
    # Made absolute, because the benchmarks run in a temporary folder.
    path = Path(name).resolve()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"{name} is not a file.")
    return path


def _write_bundled(purpose: str, folder: Path) -> Path:
    """Writes a bundled text as plain text. Its chats are left out, because they need a model's chat template."""
    (bundled,) = Path(hubquant.__file__).parent.rglob(f"{purpose}.jsonl")
    with bundled.open(encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    path = folder / f"{purpose}.txt"
    path.write_text("\n\n".join(record["text"] for record in records if "text" in record), encoding="utf-8")
    return path
