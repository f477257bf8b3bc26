"""What a measured loss means to a reader."""

import math
from collections.abc import Mapping
from typing import Any

_RUINOUS_KL, _RUINOUS_PERPLEXITY = 1.0, 3.0


def meaning_of(kl: float) -> str:
    """The cross-entropy against the source exceeds the source's own by exactly the KL divergence."""
    ratio = math.exp(min(kl, 20))
    rise = f"{ratio:,.1f} times as high" if ratio >= 2 else f"{ratio - 1:.1%} higher"
    return f"At a KL divergence of {kl:.3g}, a copy's perplexity on the source's own predictions is {rise}."


def ruin_warning(evaluation: Mapping[str, Any]) -> str | None:
    """A warning, if the copy has lost so much that nobody should use it unawares."""
    kl, ratio = evaluation["kl"], evaluation["perplexity"] / evaluation["source_perplexity"]
    if kl < _RUINOUS_KL and ratio < _RUINOUS_PERPLEXITY:
        return None
    return (
        f"This copy is badly damaged: its KL divergence from the source is {kl:.2f}, and its perplexity is "
        f"{ratio:.1f} times the source's. Choose a larger one."
    )
