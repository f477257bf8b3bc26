"""The section of a card that lists the model's other sizes. Two marks enclose it, so that it can be replaced alone."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from hubquant_cards.plot import Point, size_against_loss
from hubquant_cards.rendering import escape_markdown, format_size, printable, render
from hubquant_cards.wording import preset_label

_BEGIN = "<!-- hubquant renews what is between these marks. Delete both to stop that. -->"
_END = "<!-- End of hubquant's table of sizes. -->"
_SECTION = re.compile(rf"{re.escape(_BEGIN)}.*?{re.escape(_END)}(?:\r?\n){{0,2}}", re.DOTALL)
_FIGURE = re.compile(r"\d+\.\d\d [kMG]B|\d+\.\d{4} ±")  # A size or a KL divergence, as a table shows it.
_LINK = re.compile(r"\]\((\S+?)\)")
_USE_SECTION = re.compile(r"^## Use$.*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)
EMPTY_SIZES = f"{_BEGIN}\n{_END}\n\n"

_PLOT_TITLE = "Further left is smaller, and lower is closer to the original"


@dataclass(frozen=True)
class Sibling:
    """One quantized copy in the table. `link` leads to the copy, and `is_here` says whether the card is about it."""

    manifest: Mapping[str, Any]
    link: str
    is_here: bool


def render_sizes(
    siblings: Sequence[Sibling], card: str, plot_file: str, collection: str = ""
) -> tuple[str, str | None] | None:
    """Return the section for a card, and its plot as SVG. The plot needs two copies that were evaluated alike.

    A shared card has its own table of files. While that table is up to date, the section only lists the other copies.
    Return None if the card's table already states these facts, so that new wording alone causes no commit to a repo.
    """
    rows = sorted(map(_row, siblings), key=lambda row: (row["format"], row["weight_bytes"], row["link"]))
    alike = comparable([row["loss"] for row in rows if row["loss"]])
    points = [
        Point(row["weight_bytes"], row["loss"]["kl"], row["preset"], row["format"], row["is_here"])
        for row in rows
        if row["loss"] in alike
    ]
    has_plot, rest_of_card = len(points) > 1, without_sizes(card)
    has_own_table = all(_is_listed(row, rest_of_card) for row in rows if row["is_here"])
    if not has_own_table and _is_current(sizes_in(card), rows, [collection, plot_file if has_plot else ""]):
        return None
    plot = size_against_loss(points, _PLOT_TITLE, shows_grades=True) if has_plot else None
    body = render(
        "sizes",
        rows=rows,
        alike=alike,
        has_own_table=has_own_table,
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
    """Replace a card's section of sizes. If the card has none, insert the new one after the section "Use"."""
    if sizes_in(card):
        return _SECTION.sub(lambda _: section, card, count=1)
    position = match.end() if (match := _USE_SECTION.search(card)) else len(card)
    return card[:position] + section + card[position:]


def _row(sibling: Sibling) -> dict[str, Any]:
    manifest, loss = sibling.manifest, sibling.manifest["measurements"].get("evaluation")
    model = manifest["plan"]["artifacts"][0]
    tested = [each for each in model["runtimes"] if each not in model["untested_runtimes"]]
    return {
        "preset": preset_label(manifest),
        "format": manifest["settings"]["format"],
        "runtimes": tested or model["runtimes"],
        "weight_bytes": model["weight_bytes"],
        "memory": manifest["plan"].get("run_memory"),
        "loss": loss,
        "file": next(iter(model["shards"])),
        "link": sibling.link,
        "is_here": sibling.is_here,
    }


def _figures(row: Mapping[str, Any]) -> list[str]:
    """Return a copy's size, its memory and its KL divergence as a table shows them, as far as they are known."""
    memory = [format_size(row["memory"]["total_bytes"])] if row["memory"] else []
    kl = [f"{row['loss']['kl']:.4f} ±"] if row["loss"] else []
    return [format_size(row["weight_bytes"]), *memory, *kl]


def _is_listed(row: Mapping[str, Any], card: str) -> bool:
    """Whether a row of a table in the card links to this copy's file, and has its latest figures."""
    parts = [f"]({quote(row['file'])})", *_figures(row)]
    return any(line.startswith("|") and all(part in line for part in parts) for line in card.splitlines())


def _is_current(section: str, rows: Sequence[Mapping[str, Any]], other_links: Iterable[str]) -> bool:
    """Whether a section has exactly the presets, the figures and the links of these rows, in whatever words."""
    links = [*(row["link"] for row in rows if not row["is_here"]), *filter(None, other_links)]
    return (
        all(escape_markdown(row["preset"]) in section for row in rows)
        and Counter(_FIGURE.findall(section)) == Counter(figure for row in rows for figure in _figures(row))
        and Counter(_LINK.findall(section)) == Counter(links)
    )
