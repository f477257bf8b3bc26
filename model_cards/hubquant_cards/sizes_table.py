"""The section of a card that lists the model's other sizes. Two marks enclose it, so that it can be replaced alone."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from hubquant_cards.plot import Point, size_against_loss
from hubquant_cards.rendering import printable, render

_BEGIN = "<!-- hubquant renews what is between these marks. Delete both to stop that. -->"
_END = "<!-- End of hubquant's table of sizes. -->"
_SECTION = re.compile(rf"{re.escape(_BEGIN)}.*?{re.escape(_END)}(?:\r?\n){{0,2}}", re.DOTALL)
EMPTY_SIZES = f"{_BEGIN}\n{_END}\n\n"


@dataclass(frozen=True)
class Sibling:
    """One quantized copy in the table. `link` leads to the copy, and `is_here` says whether the card is about it."""

    manifest: Mapping[str, Any]
    link: str
    is_here: bool


def render_sizes(
    siblings: Sequence[Sibling], card: str, plot_file: str, collection: str = ""
) -> tuple[str, str | None]:
    """Return the section for a card, and its plot as SVG. The plot needs two copies that were evaluated alike.

    A shared card has its own table of files. While that table is up to date, the section only lists the other copies.
    """
    rows = sorted(map(_row, siblings), key=lambda row: (row["format"], row["weight_bytes"], row["link"]))
    alike = comparable([row["loss"] for row in rows if row["loss"]])
    points = [
        Point(row["weight_bytes"], row["loss"]["kl"], row["preset"], row["format"], row["is_here"])
        for row in rows
        if row["loss"] in alike
    ]
    plot = size_against_loss(points) if len(points) > 1 else None
    body = render(
        "sizes",
        rows=rows,
        alike=alike,
        has_own_table=all(_is_listed(row, without_sizes(card)) for row in rows if row["is_here"]),
        context=common_context(row["memory"] for row in rows),
        plot=plot_file if plot else None,
        collection=collection,
    )
    return f"{_BEGIN}\n\n{printable(body).strip()}\n\n{_END}\n\n", plot


def comparable(losses: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Return the evaluations that were made on the commonest text. Only those can be compared."""
    texts = [loss.get("windows_hash") or (loss["text"], loss["windows"], loss["seq_len"]) for loss in losses]
    commonest = max(texts, key=texts.count, default=None)
    return [loss for loss, text in zip(losses, texts, strict=True) if text == commonest]


def common_context(memories: Iterable[Mapping[str, Any] | None]) -> int | None:
    """Return the length of context that all these estimates of memory assume, or None if they differ."""
    contexts = {memory["context"] for memory in memories if memory}
    return contexts.pop() if len(contexts) == 1 else None


def sizes_in(card: str) -> str:
    """Return a card's section of sizes with its marks, or "" if the card has none."""
    return match[0] if (match := _SECTION.search(card)) else ""


def without_sizes(card: str) -> str:
    """Return a card without its section of sizes."""
    return _SECTION.sub("", card)


def with_sizes(card: str, section: str) -> str:
    """Replace a card's section of sizes. If the card has none, insert the section before the heading "Use"."""
    if sizes_in(card):
        return _SECTION.sub(lambda _: section, card, count=1)
    position = match.start() if (match := re.search("^## Use$", card, re.MULTILINE)) else len(card)
    return card[:position] + section + card[position:]


def preset_label(manifest: Mapping[str, Any]) -> str:
    """Return the label of a copy's size, such as "4bit". An older manifest has only its preset or its size."""
    settings = manifest["settings"]
    return str(manifest["plan"].get("label") or settings.get("preset") or settings.get("size"))


def _row(sibling: Sibling) -> dict[str, Any]:
    manifest, loss = sibling.manifest, sibling.manifest["measurements"].get("evaluation")
    model = manifest["plan"]["artifacts"][0]
    return {
        "preset": preset_label(manifest),
        "format": manifest["settings"]["format"],
        "method": manifest["settings"]["method"],
        "weight_bytes": model["weight_bytes"],
        "disk_bpw": model["disk_bpw"],
        "memory": manifest["plan"].get("run_memory"),
        "loss": loss,
        "file": next(iter(model["shards"])),
        "link": sibling.link,
        "is_here": sibling.is_here,
    }


def _is_listed(row: Mapping[str, Any], card: str) -> bool:
    """Whether a table in the card links to this copy's file, and has its latest figure."""
    link, figure = f"]({quote(row['file'])})", f"{row['loss']['kl']:.4f} ±" if row["loss"] else ""
    return any(line.startswith("|") and link in line and figure in line for line in card.splitlines())
