"""A plain ladder of four rungs beside four runs of their own, from the disk and from a Hub on loopback."""

import argparse
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from measure import GRANITE, HUBQUANT, download, run
from support.hub import Hub

PRESETS = ("3bit", "4bit", "6bit", "8bit")


def seconds(source: object, presets: list[str], *flags: str) -> float:
    command = [HUBQUANT, "convert", source, "--method", "rtn", *flags]
    total = sum(run([*command, "--preset", each, "-o", each]).seconds for each in presets)
    for folder in presets:
        shutil.rmtree(folder)
    return total


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    source, hub = download(given.model), Hub(scratch / "hub")
    hub.add_repo("org/model", source)
    os.chdir(scratch)
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(scratch / "client"), "HF_HUB_DISABLE_XET": "1"}
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))

    print("| Source | Four runs | The ladder | Share | The source's bytes that it read |\n|---|--:|--:|--:|--:|")
    for title, place, flags in (("On the disk", source, ()), ("Streamed", "org/model", ("--stream",))):
        alone, together = [], []
        for _ in range(given.runs):
            alone.append(seconds(place, list(PRESETS), *flags))
            hub.sent.clear()
            together.append(seconds(place, [",".join(PRESETS)], *flags))
        four, one = statistics.median(alone), statistics.median(together)
        read = sum(count for path, count in hub.sent.items() if path.endswith(".safetensors"))
        print(f"| {title} | {four:.1f} s | {one:.1f} s | {one / four:.0%} | {f'{read / size:.1%}' if flags else ''} |")
    hub.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
