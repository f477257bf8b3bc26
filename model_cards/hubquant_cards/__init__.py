"""Renders model cards. A card depends only on hubquant.json and on the wording of its format and method."""

from hubquant_cards.card import render_card, render_plot, render_shared_card
from hubquant_cards.custom_template import check_template, template_metadata
from hubquant_cards.llama_cpp_tags import is_companion
from hubquant_cards.metadata import source_metadata
from hubquant_cards.plot import Point, size_against_loss
from hubquant_cards.repo_names import with_repos, without_repos
from hubquant_cards.sizes_table import EMPTY_SIZES, Sibling, render_sizes, sizes_in, with_sizes, without_sizes
from hubquant_cards.usage import generate_command
from hubquant_cards.wording import FormatWording, ruin_warning

__all__ = [
    "EMPTY_SIZES",
    "FormatWording",
    "Point",
    "Sibling",
    "check_template",
    "generate_command",
    "is_companion",
    "render_card",
    "render_plot",
    "render_shared_card",
    "render_sizes",
    "ruin_warning",
    "size_against_loss",
    "sizes_in",
    "source_metadata",
    "template_metadata",
    "with_repos",
    "with_sizes",
    "without_repos",
    "without_sizes",
]
