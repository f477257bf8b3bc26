"""Model cards. A card is a function of hubquant.json, and of the wording of its format and method."""

from hubquant_cards.card import render_card, render_plot, render_shared_card, with_repos, without_repos
from hubquant_cards.usage import generate_command
from hubquant_cards.wording import FormatWording

__all__ = [
    "FormatWording",
    "generate_command",
    "render_card",
    "render_plot",
    "render_shared_card",
    "with_repos",
    "without_repos",
]
