"""The section of a card that lists the model's other sizes. It lies between marks, so that it can be renewed alone."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hubquant_cards.loss import meaning_of, ruin_warning
from hubquant_cards.plot import Point, size_against_loss
from hubquant_cards.rendering import printable, render

_BEGIN = "<!-- hubquant renews what is between these marks. Delete both to stop that. -->"
_END = "<!-- End of hubquant's table of sizes. -->"
_SECTION = re.compile(rf"{re.escape(_BEGIN)}.*?{re.escape(_END)}(?:\r?\n){{0,2}}", re.DOTALL)
EMPTY_SIZES = f"{_BEGIN}\n{_END}\n\n"


@dataclass(frozen=True)
class Sibling:
    """One quantized copy of the model: its manifest, where its link leads, and whether this card is its own."""

    manifest: Mapping[str, Any]
    link: str
    is_here: bool


def render_sizes(siblings: Sequence[Sibling], plot_file: str, collection: str = "") -> tuple[str, str | None]:
    """The section, and its plot as SVG if two of the copies were measured alike."""
    rows = sorted(map(_row, siblings), key=lambda row: (row["format"], row["weight_bytes"], row["link"]))
    measured = [row for row in rows if row["loss"]]
    texts = [_text_of(row["loss"]) for row in measured]
    usual = max(texts, key=texts.count, default=None)
    alike = [row for row in measured if _text_of(row["loss"]) == usual]
    points = [
        Point(row["weight_bytes"], row["loss"]["kl"], row["preset"], row["format"], row["is_here"]) for row in alike
    ]
    plot = size_against_loss(points) if len(points) > 1 else None
    own = next((row for row in measured if row["is_here"]), measured[0] if measured else None)
    contexts = {row["memory"]["context"] for row in rows if row["memory"]}
    body = render(
        "sizes",
        rows=rows,
        alike=alike,
        measured=measured,
        meaning=meaning_of(own["loss"]["kl"]) if own else "",
        context=contexts.pop() if len(contexts) == 1 else None,
        plot=plot_file if plot else None,
        collection=collection,
    )
    return f"{_BEGIN}\n\n{printable(body).strip()}\n\n{_END}\n\n", plot


def sizes_in(card: str) -> str:
    """The card's section, or nothing."""
    return found[0] if (found := _SECTION.search(card)) else ""


def without_sizes(card: str) -> str:
    return _SECTION.sub("", card)


def with_sizes(card: str, section: str) -> str:
    """The section takes the place of the card's own, or else goes before the instructions for use."""
    if sizes_in(card):
        return _SECTION.sub(lambda _: section, card, count=1)
    place = found.start() if (found := re.search("^## Use$", card, re.MULTILINE)) else len(card)
    return card[:place] + section + card[place:]


def preset_of(manifest: Mapping[str, Any]) -> str:
    """What its name calls it. Older manifests have no label."""
    settings = manifest["settings"]
    return str(manifest["plan"].get("label") or settings.get("preset") or settings.get("size"))


def _row(sibling: Sibling) -> dict[str, Any]:
    manifest, loss = sibling.manifest, sibling.manifest["measurements"].get("evaluation")
    model = manifest["plan"]["artifacts"][0]
    return {
        "preset": preset_of(manifest),
        "format": manifest["settings"]["format"],
        "method": manifest["settings"]["method"],
        "weight_bytes": model["weight_bytes"],
        "disk_bpw": model["disk_bpw"],
        "memory": manifest["plan"].get("run_memory"),
        "loss": loss,
        "is_ruined": bool(loss and ruin_warning(loss)),
        "link": sibling.link,
        "is_here": sibling.is_here,
    }


def _text_of(loss: Mapping[str, Any]) -> object:
    return loss.get("windows_hash") or (loss["text"], loss["windows"], loss["seq_len"])
