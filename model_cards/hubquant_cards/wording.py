"""The phrases of a card that are not in its templates: a format's wording, and the words for a measured loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_RUINOUS_KL, _RUINOUS_PERPLEXITY_RATIO = 1.0, 3.0
# The word for a loss, and the KL divergence below which it applies.
LOSS_GRADES = {"negligible": 0.01, "small": 0.05, "moderate": 0.15, "large": 0.5}
WORST_GRADE = "severe"
QUANTIZING_EXPLAINED = "Quantizing rounds a model's weights to fewer bits, so that it needs less memory."


@dataclass(frozen=True)
class FormatWording:
    """What a card says differently for each format. Each format provides one."""

    title: str  # Follows the word "quantized", as in "to GGUF".
    stored_beside_codes: str  # What else counts towards the bits per weight, as in "scales, biases".
    library: str  # For the Hub's `library_name`, unless transformers loads the model.
    packages: str = ""  # What to install, if the packages are not named like the runtimes.
    plain_remark: str = ""  # Follows the statement that the method is RTN.
    server: str = ""  # The runtime that most readers will use, if it has a command to serve a model.


def preset_label(manifest: Mapping[str, Any]) -> str:
    """Return the label of a copy's size, such as "4bit". An older manifest has only its preset or its size."""
    settings = manifest["settings"]
    return str(manifest["plan"].get("label") or settings.get("preset") or settings.get("size"))


def agreement_in_100(evaluation: Mapping[str, Any]) -> int:
    """Return how many times in 100 a copy picks the same next token as its source."""
    return min(round(100 * float(evaluation["top1_agreement"])), 99)  # 100 would promise a perfect copy.


def loss_grade(evaluation: Mapping[str, Any]) -> str:
    """Return the word for a measured loss, such as "small"."""
    if ruin_warning(evaluation):
        return "badly damaged"
    return next((grade for grade, limit in LOSS_GRADES.items() if evaluation["kl"] < limit), WORST_GRADE)


def ruin_warning(evaluation: Mapping[str, Any]) -> str | None:
    """Return a warning if the measured loss is so large that nobody should use the copy unawares, or else None."""
    kl, ratio = evaluation["kl"], evaluation["perplexity"] / evaluation["source_perplexity"]
    if kl < _RUINOUS_KL and ratio < _RUINOUS_PERPLEXITY_RATIO:
        return None
    return (
        f"This copy is badly damaged: its KL divergence from the source is {kl:.2f}, and its perplexity is "
        f"{ratio:.1f} times the source's. Choose a larger one."
    )
