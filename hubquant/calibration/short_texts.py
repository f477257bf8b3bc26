"""Chooses how much text the default calibration and the default evaluation use.

On a CPU, each may take as long as the source takes to download at 1 Gbit/s. Times are estimated from the model's shapes
for a modest CPU, and never from a clock. So every machine without a GPU makes the same choice.
"""

from collections.abc import Callable
from typing import NamedTuple

from hubquant.calibration.memory_estimates import Workload
from hubquant.model.weights import is_expert_stack


class TextSize(NamedTuple):
    samples: int
    seq_len: int


_BYTES_PER_SECOND = 125e6
_SECONDS_ALWAYS_ALLOWED = 60  # However small the download is.

# Seconds on the modest CPU, which is about two cores of a recent server.
_PER_PRODUCT = 1e-11  # One weight times one token.
_PER_SEARCHED_WEIGHT = 2e-9
_PER_DECODED_WEIGHT = 3e-9
_PER_SWEPT_WEIGHT, _PER_SWEPT_WEIGHT_AND_COLUMN = 8e-9, 2e-12
_PER_HESSIAN_ENTRY, _PER_HESSIAN_ENTRY_AND_COLUMN = 1.2e-8, 2.5e-12
_GPTQ_PASSES = 1.5  # GPTQ runs parts of a layer twice, and sums Hessians.

# Both methods gain more from further documents than from longer windows, and little from more text than this.
_FOR_IMPORTANCES, _FOR_GPTQ = TextSize(8, 64), TextSize(12, 128)
# A mixture gets enough text for its average expert to see this many tokens.
_EXPERT_TOKENS_FOR_IMPORTANCES, _EXPERT_TOKENS_FOR_GPTQ = 128, 384
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64
_MEASURED_WINDOWS, _MEASURED_LENGTHS = 8, (256, 128, 64)  # Two windows of each kind in the bundled text.


def seconds_allowed(source_bytes: int, has_gpu: bool) -> float:
    """Return the time that calibrating by default may take. Measuring by default may take as long again."""
    return float("inf") if has_gpu else max(download_seconds(source_bytes), _SECONDS_ALWAYS_ALLOWED)


def download_seconds(source_bytes: int) -> float:
    """Return the time that the source takes to download at 1 Gbit/s."""
    return source_bytes / _BYTES_PER_SECOND


def text_for_importances(model: Workload, seconds: float) -> TextSize | None:
    """Return the text from which to collect importances, or None if even the shortest would take too long."""
    searching = _PER_SEARCHED_WEIGHT * sum(weight.size for weight in model.modules)
    wanted = _wanted_text(model, _FOR_IMPORTANCES, _EXPERT_TOKENS_FOR_IMPORTANCES)
    return _longest_text(seconds, wanted, _FEWEST_SAMPLES, lambda tokens: searching + _pass_seconds(model, tokens))


def text_for_gptq(model: Workload, seconds: float) -> TextSize | None:
    """Return the text for GPTQ, or None if even half of it would take too long."""
    # Within a layer, most matrices with equal columns share their input, and so their Hessian.
    hessians = {(weight.layer, len(weight.pieces), weight.columns) for weight in model.modules}
    solving = sum(count * n**2 * (_PER_HESSIAN_ENTRY + _PER_HESSIAN_ENTRY_AND_COLUMN * n) for _, count, n in hessians)
    for weight in model.modules:
        solving += weight.size * (_PER_SWEPT_WEIGHT + _PER_SWEPT_WEIGHT_AND_COLUMN * weight.columns)
    wanted = _wanted_text(model, _FOR_GPTQ, _EXPERT_TOKENS_FOR_GPTQ)
    fewest = wanted.samples // 2
    return _longest_text(seconds, wanted, fewest, lambda tokens: solving + _GPTQ_PASSES * _pass_seconds(model, tokens))


def text_for_measuring(model: Workload, seconds: float) -> TextSize | None:
    """Return the held-out text that goes through the source and a copy, or None if any would take too long."""
    decoding = _PER_DECODED_WEIGHT * sum(weight.size for weight in model.modules)
    for seq_len in _MEASURED_LENGTHS:
        tokens = _MEASURED_WINDOWS * seq_len
        through_head = _PER_PRODUCT * tokens * model.embedding.size
        if decoding + 2 * (_pass_seconds(model, tokens) + through_head) <= seconds:
            return TextSize(_MEASURED_WINDOWS, seq_len)
    return None


def _wanted_text(model: Workload, for_dense: TextSize, tokens_per_expert: int) -> TextSize:
    """Return the text that a model should get. Each expert of a mixture sees only some of the tokens."""
    tokens = tokens_per_expert * model.experts // max(model.experts_per_token, 1)
    return TextSize(min(max(for_dense.samples, tokens // for_dense.seq_len), _MOST_SAMPLES), for_dense.seq_len)


def _longest_text(seconds: float, wanted: TextSize, fewest: int, cost: Callable[[int], float]) -> TextSize | None:
    """Return the longest text that takes at most `seconds`. `cost` gives the seconds for a number of tokens."""
    sizes = (TextSize(samples, wanted.seq_len) for samples in range(wanted.samples, fewest - 1, -1))
    return next((size for size in sizes if cost(size.samples * size.seq_len) <= seconds), None)


def _pass_seconds(model: Workload, tokens: int) -> float:
    """Estimate one pass through the layers. Each token goes through only the experts that it is routed to."""
    share = model.experts_per_token / max(model.experts, 1)
    active = sum(weight.size * (share if is_expert_stack(weight) else 1) for weight in model.modules)
    return _PER_PRODUCT * active * tokens
