"""Model cards. A card is a function of the content of hubquant.json, and of nothing else."""

from hubquant_cards.card import render_card, render_plot, with_repos, without_repos
from hubquant_cards.usage import generate_command

__all__ = ["generate_command", "render_card", "render_plot", "with_repos", "without_repos"]
