"""What `--eval`, `--no-eval` and `--max-kl` ask for, and the rule that keeps a lossy copy from being published."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hubquant.errors import InputError, TooLossy
from hubquant.records.results import Evaluation
from hubquant.text import whole_number

RUINED_KL = 2.0  # A copy that measures this or more is published only with a `--max-kl` that allows it.


@dataclass(frozen=True)
class EvaluationRequest:
    """What to evaluate on, and which copies to hold back.

    `text` is None for the bundled text. A copy over `max_kl` is not published. Without `max_kl`, the limit for a push
    is `RUINED_KL`. `is_default` is true for the short evaluation that a push makes unasked.
    """

    text: str | os.PathLike[str] | Sequence[str] | None = None
    samples: int | None = None
    seq_len: int | None = None
    max_kl: float | None = None
    for_push: bool = False
    is_default: bool = False


DEFAULT_EVALUATION = EvaluationRequest(for_push=True, is_default=True)


def requested_evaluation(
    eval: Any, max_kl: object, options: Mapping[str, Any], for_push: bool
) -> EvaluationRequest | None:
    """Return what `--eval`, `--max-kl`, `--samples` and `--seq-len` ask for, or None if nothing is evaluated.

    `eval` is None if the user gave neither `--eval` nor `--no-eval`. A push then evaluates by default.
    """
    if not eval and max_kl is None:
        return DEFAULT_EVALUATION if for_push and eval is None else None
    samples, seq_len = (whole_number(options.get(key)) for key in ("samples", "seq_len"))
    text = None if isinstance(eval, bool) else eval or None
    return EvaluationRequest(text, samples, seq_len, None if max_kl is None else _parse_kl(max_kl), for_push)


def exceeded_limit(evaluation: Evaluation | None, request: EvaluationRequest | None) -> float | None:
    """Return the limit that holds a copy with these figures back, or else None. NaN is over every limit."""
    if not (evaluation and request):
        return None
    if request.max_kl is not None:
        return None if evaluation.kl <= request.max_kl else request.max_kl
    return None if evaluation.kl < RUINED_KL or not request.for_push else RUINED_KL


def check_max_kl(evaluation: Evaluation | None, request: EvaluationRequest | None, name: object) -> None:
    """Raise `TooLossy` if the model of this name is over `--max-kl`, or is too damaged to publish."""
    if not (evaluation and request and (limit := exceeded_limit(evaluation, request))):
        return
    fact = f"The KL divergence of {name} is {evaluation.kl:.4f}"
    if request.max_kl is not None:
        raise TooLossy(
            f"{fact}, which is over --max-kl {limit:g}, so it is not published. "
            "Choose a larger size, or --method best.",
            evaluation.kl,
        )
    allowing = "the preset with a --max-kl that allows it, or " if math.isfinite(evaluation.kl) else ""
    raise TooLossy(
        f"{fact}. At {limit:g} or more a copy is of little use, so it is not published. Use --method best or a larger "
        f"preset. To publish it anyway, give {allowing}--no-eval.",
        evaluation.kl,
    )


def _parse_kl(value: object) -> float:
    try:
        kl = float(str(value))
    except ValueError:
        kl = 0.0
    if not 0 < kl < float("inf"):
        raise InputError(f"--max-kl {value} is not possible. Use a number above 0, such as 0.1.")
    return kl
