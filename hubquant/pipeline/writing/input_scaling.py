"""What a calibration adds for modules whose inputs the runtime rounds: static scales for FP4, and smoothing for INT8.

Both concern several weights, which may lie in different shards. A resumed run, perhaps on another machine, measures
slightly different activations. So each receipt records what its shard was made with, and those values stay.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import msgspec
import numpy as np

from hubquant.calibration.findings import Finding
from hubquant.checkpoints.container import PlacedWeight
from hubquant.errors import InputError
from hubquant.model.entries import Role
from hubquant.model.importances import Importances
from hubquant.model.smoothing import Smoother, Smoothing
from hubquant.model.weights import Weight, fused_matrix
from hubquant.quants.small_floats import nvfp4_global_scale
from hubquant.records.receipt import Receipt
from hubquant_kernels import Packed

# Larger inputs than the scale allows for are clipped. On other text, SmolLM2's peaks were up to 1.5 times those of the
# default text. More room would cost precision in models whose first token has inputs 10,000 times the usual.
_HEADROOM = 2
_SMOOTHED = "Smoothing the activations has rescaled some weights, so the source's LoRA adapters do not fit this copy."
_LAYERS_PEAK = "Given their layer's activation scale, because the calibration text gave them no inputs"


def smoothings_in(receipts: Iterable[Receipt]) -> list[Smoothing]:
    """Return the smoothings that these shards were made with, each once."""
    recorded = (msgspec.convert(each, Smoothing) for receipt in receipts for each in receipt.smoothings)
    return sorted(set(recorded), key=lambda smoothing: smoothing.producer)


def smoothing_notes(smoothings: Collection[Smoothing]) -> list[str]:
    """Return what users of a copy with these smoothings should know."""
    return [_SMOOTHED] if smoothings else []


class InputScaling:
    """The input peaks and the smoothings of one conversion. `steps` fills them in as the importances arrive."""

    def __init__(
        self,
        contents: Sequence[PlacedWeight],
        fused: Mapping[str, tuple[str, ...]],
        receipts: Collection[Receipt],
        finished: Collection[str],
        smooths: bool,
    ) -> None:
        """`receipts` are those of the finished shards, and `finished` has the ids of the weights in them."""
        self._placed, self._fused, self._finished = {placed.weight.id: placed for placed in contents}, fused, finished
        self._peaks = {name: peak for receipt in receipts for name, peak in receipt.input_peaks.items()}
        self._smooths, self._smoothings = smooths, smoothings_in(receipts)
        self.smoother = Smoother((placed.weight for placed in contents), self._smoothings)
        self.findings: set[Finding] = set()

    @property
    def notes(self) -> list[str]:
        """What users of the output should know about its smoothing, once all steps are taken."""
        return smoothing_notes(self._smoothings)

    def steps(self, step_of: Mapping[str, int], importances: Importances) -> Iterator[None]:
        """Each `next` fixes one step's peaks and smoothings.

        By then, the pass must have added that step to the `importances`.
        """
        by_step = defaultdict(list)
        for id in self._placed:
            by_step[step_of[id]].append(id)
        for step in count():
            self._add_peaks(by_step[step], importances)
            for id in by_step[step]:
                if id in importances and (smoothing := importances[id].smoothing) and self._may_apply(smoothing):
                    self._smoothings.append(smoothing)
                    self.smoother.add(smoothing)
            yield

    def with_input_scale(self, weight: Weight, packed: Packed) -> Packed:
        """Add the global scale of the module's inputs to some of its rows."""
        scale = nvfp4_global_scale(self._peaks[self._peak_name(weight)])
        return replace(packed, input_scales=np.full((len(packed.words), 1), scale, np.float32))

    def with_record(self, receipt: Receipt, contents: Sequence[PlacedWeight]) -> Receipt:
        """Add to a shard's receipt the peaks and the smoothings that concern its `contents`."""
        ids = {placed.weight.id for placed in contents}
        names = (self._peak_name(placed.weight) for placed in contents if _has_scale(placed))
        smoothings = [vars(smoothing) for smoothing in list(self._smoothings) if ids.intersection(smoothing.members)]
        return replace(receipt, input_peaks={name: self._peaks[name] for name in names}, smoothings=smoothings)

    def _peak_name(self, weight: Weight) -> str:
        """Return the name under which the modules that a server fuses have one peak.

        A layer's experts share it too, because some kernels take only one. So an expert that saw few tokens is not
        clipped, and one that saw none needs no guess.
        """
        return fused_matrix(weight, self._fused)[1]

    def _add_peaks(self, ids: Sequence[str], importances: Importances) -> None:
        measured = {id: importances[id].peak for id in ids if id in importances}
        peaks = defaultdict[str, float](float)
        for weight in (self._placed[id].weight for id in ids if _has_scale(self._placed[id])):
            if not (peak := measured.get(weight.id)):
                peak = max(measured.values(), default=0)
                self.findings.add((weight.id, _LAYERS_PEAK, weight.label))
            if not 0 < peak < math.inf:
                raise InputError(
                    f"The inputs of {weight.label} are zero or not finite on the calibration text, so they give no "
                    "activation scale. Check that the source runs, or use --preset nvfp4."
                )
            peaks[self._peak_name(weight)] = max(peaks[self._peak_name(weight)], _HEADROOM * peak)
        self._peaks = peaks | self._peaks

    def _may_apply(self, smoothing: Smoothing) -> bool:
        """Return whether the smoothing helps a module with INT8 inputs, and all its weights may still be rescaled.

        A weight may not be rescaled if it has another quantized type, is reordered, or is already written.
        """
        members = [self._placed[id] for id in smoothing.members]
        return (
            self._smooths
            and any(placed.codec and placed.codec.is_smoothed for placed in members[1:])
            and all(not placed.codec or placed.codec.is_smoothed for placed in members)
            and all(placed.weight.id not in self._finished and _is_in_order(placed.weight) for placed in members)
        )


def _has_scale(placed: PlacedWeight) -> bool:
    return bool(placed.codec and placed.codec.needs_input_peak)


def _is_in_order(weight: Weight) -> bool:
    """Whether the output orders the weight's rows and columns as the running model does.

    The running model transposes experts as the output does, so for them only an arrangement matters.
    """
    return weight == weight.as_stored or (weight.role is Role.ROUTED_EXPERT and not weight.arrangement)
