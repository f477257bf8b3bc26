"""How much text the defaults run through a model: enough to pay, and on a CPU no more than its time is worth.

The limit is the time that the source takes to download at 1 Gbit/s. Times are estimated from the model's shapes for a
modest CPU, and never from a clock. So every machine without a GPU makes the same choice.
"""

from collections.abc import Callable
from typing import NamedTuple

from hubquant.calibration.memory_estimates import Workload, is_expert_stack


class TextSize(NamedTuple):
    samples: int
    seq_len: int


_BYTES_PER_SECOND = 125e6
_SECONDS_ALWAYS_ALLOWED = 60  # Nobody minds a minute, however small the download.

# Seconds on the modest CPU.
_PER_PRODUCT = 1e-11  # One weight times one token.
_PER_SEARCHED_WEIGHT = 3e-9
_PER_DECODED_WEIGHT = 3e-9
_PER_SWEPT_WEIGHT = 8e-9
_GPTQ_PASSES = 3  # Running a layer up to each group of modules, and summing Hessians, cost about three passes.

_SEQ_LEN = 256
_IMPORTANCE_SEQ_LEN = 64  # Importances gain more from further documents than from longer windows.
_FEWEST_SAMPLES = 4
_IMPORTANCE_SAMPLES, _GPTQ_SAMPLES = 8, 16
_TOKENS_PER_EXPERT = 128  # A mixture gets enough text for its average expert to see this many tokens.
_MOST_SAMPLES = 64
_MEASURED_WINDOWS, _MEASURED_LENGTHS = 8, (256, 128, 64)  # Two windows of each kind in the bundled text.


def seconds_allowed(source_bytes: int, has_gpu: bool) -> float:
    """Return the time that calibrating by default may take. Measuring by default may take as long again."""
    return float("inf") if has_gpu else max(source_bytes / _BYTES_PER_SECOND, _SECONDS_ALWAYS_ALLOWED)


def download_seconds(source_bytes: int) -> float:
    return source_bytes / _BYTES_PER_SECOND


def text_for_importances(model: Workload, seconds: float) -> TextSize | None:
    """Return the text from which to collect importances, or None if even the shortest would take too long."""
    searching = _PER_SEARCHED_WEIGHT * sum(weight.size for weight in model.modules)
    wanted = _text_for(model, TextSize(_IMPORTANCE_SAMPLES, _IMPORTANCE_SEQ_LEN))
    return _within(seconds, wanted, _FEWEST_SAMPLES, lambda tokens: searching + _pass_seconds(model, tokens))


def text_for_gptq(model: Workload, seconds: float) -> TextSize | None:
    """Return the text for GPTQ, or None if it would take too long. With little text, importances do as well."""
    solving = sum(
        _PER_SWEPT_WEIGHT * weight.size
        + _PER_PRODUCT * (weight.size * weight.columns / 2 + len(weight.pieces) * weight.columns**3 / 6)
        for weight in model.modules
    )
    wanted = _text_for(model, TextSize(_GPTQ_SAMPLES, _SEQ_LEN))
    fewest = wanted.samples // 2
    return _within(seconds, wanted, fewest, lambda tokens: solving + _GPTQ_PASSES * _pass_seconds(model, tokens))


def text_for_measuring(model: Workload, seconds: float) -> TextSize | None:
    """Return the held-out text that goes through the source and a copy, or None if any would take too long."""
    decoding = _PER_DECODED_WEIGHT * sum(weight.size for weight in model.modules)
    for seq_len in _MEASURED_LENGTHS:
        tokens = _MEASURED_WINDOWS * seq_len
        through_head = _PER_PRODUCT * tokens * model.embedding.size
        if decoding + 2 * (_pass_seconds(model, tokens) + through_head) <= seconds:
            return TextSize(_MEASURED_WINDOWS, seq_len)
    return None


def _text_for(model: Workload, if_dense: TextSize) -> TextSize:
    """Return the text that a model should get. Each expert of a mixture sees only some of the tokens."""
    tokens = _TOKENS_PER_EXPERT * model.experts // max(model.experts_per_token, 1)
    return TextSize(min(max(if_dense.samples, tokens // if_dense.seq_len), _MOST_SAMPLES), if_dense.seq_len)


def _within(seconds: float, wanted: TextSize, fewest: int, cost: Callable[[int], float]) -> TextSize | None:
    sizes = (TextSize(samples, wanted.seq_len) for samples in range(wanted.samples, fewest - 1, -1))
    return next((size for size in sizes if cost(size.samples * size.seq_len) <= seconds), None)


def _pass_seconds(model: Workload, tokens: int) -> float:
    """Estimate one pass through the layers. A token meets only its own experts."""
    share = model.experts_per_token / max(model.experts, 1)
    active = sum(weight.size * (share if is_expert_stack(weight) else 1) for weight in model.modules)
    return _PER_PRODUCT * active * tokens
