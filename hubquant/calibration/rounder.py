"""Gives matrices to a method, a stack at a time, and stores the resulting codes."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch

from hubquant.calibration.code_store import CodeStore
from hubquant.calibration.codebook_grids import grids_of
from hubquant.calibration.findings import CALIBRATED, Finding, matrix_name
from hubquant.calibration.grids import Grids, Rounded, stacked
from hubquant.calibration.layer import Matrices
from hubquant.calibration.method import Method
from hubquant.calibration.moments import Moments, SharedMoments, importance_of
from hubquant.checkpoints.container import PlacedWeight
from hubquant.checkpoints.peaks import Peaks
from hubquant.model.weights import Key, Weight
from hubquant.quants.codec import GridCodec

Prepared = Mapping[int, tuple[Moments, Any]]  # By piece: its moments, and the result of `Method.prepare`.


@dataclass(frozen=True)
class Selection:
    """Some of the `matrices`, by their piece numbers."""

    matrices: Matrices
    pieces: Sequence[int]

    @property
    def is_all(self) -> bool:
        return len(self.pieces) == len(self.matrices.pieces)

    def weights(self, copy: bool = False) -> torch.Tensor:
        """Return the source's values in float32, as (matrices, rows, columns)."""
        exact, first = self.matrices.exact, self.matrices.pieces.start
        selected = exact if self.is_all else stacked([exact[piece - first] for piece in self.pieces])
        return selected.to(torch.float32, copy=copy)

    def set_live(self, values: torch.Tensor) -> None:
        """Overwrite the values that the model runs on."""
        live, first = self.matrices.live, self.matrices.pieces.start
        if self.is_all:
            live.copy_(values)
            return
        for piece, matrix in zip(self.pieces, values, strict=True):
            live[piece - first] = matrix


@dataclass(frozen=True)
class Rounder:
    """Rounds the `wanted` matrices with a method, and falls back to RTN for a matrix that cannot be calibrated.

    The `wanted` matrices are the matrices of the unfinished shards. `tokens` is the size of the calibration text.
    `findings` collects the events of the current step.
    """

    method: Method
    wanted: Mapping[Key, PlacedWeight]
    peaks: Peaks
    store: CodeStore
    tokens: int
    findings: set[Finding] = field(default_factory=set)

    @property
    def fewest_tokens(self) -> int:
        """How many tokens a matrix must see to be rounded by its own moments."""
        return max(1, math.ceil(self.method.settings.fewest_tokens * self.tokens))

    def wants(self, weight: Weight) -> bool:
        """Tell whether any piece of the weight is still to be rounded."""
        return any((weight.id, piece) in self.wanted for piece in weight.pieces)

    def round(self, group: Sequence[Matrices], moments: Sequence[Moments]) -> None:
        """Round weights that share their inputs. `moments` has one entry for each piece."""
        prepared: dict[object, Prepared] = {}
        for matrices in group:
            if pieces := self.wanted_pieces(matrices):
                # GPTQ's order of columns depends on the group size.
                group_size = self.grids(Selection(matrices, pieces[:1])).group
                if (key := (group_size, *pieces)) not in prepared:
                    prepared[key] = self.prepare(matrices, moments)
                self.round_prepared(matrices, prepared[key])

    def prepare(self, matrices: Matrices, moments: Sequence[Moments]) -> Prepared:
        """Let the method prepare each wanted piece. Pieces that must fall back to RTN are left out."""
        if self.method.survives_overflow and matrices.live.device.type != "cpu":
            # Checking for overflows would wait for the device, so check only after the method has failed.
            findings_before = set(self.findings)
            usable = self.usable_moments(matrices, moments, checks_overflow=False)
            if len(prepared := self._prepare_usable(matrices, usable)) == len(usable):
                return prepared
            self.findings.intersection_update(findings_before)
        return self._prepare_usable(matrices, self.usable_moments(matrices, moments))

    def _prepare_usable(self, matrices: Matrices, usable: Mapping[int, Moments]) -> Prepared:
        """Call the method's `prepare_stack`. Shared moments are prepared only once for each group size."""
        if not usable:
            return {}
        group_size, weight = self.grids(Selection(matrices, [min(usable)])).group, matrices.weight
        shared = next((each for each in usable.values() if isinstance(each, SharedMoments)), None)
        own = {piece: each for piece, each in usable.items() if each is not shared}

        def prepare(stack: Sequence[Moments]) -> Sequence[Any]:
            return self.method.prepare_stack(stack, group_size, partial(self.note, weight))

        if shared and shared.prepared.get(group_size) is None:
            (shared.prepared[group_size],) = prepare([shared])
        inputs = dict.fromkeys(usable, shared.prepared[group_size] if shared else None)
        if own:
            inputs.update(zip(own, prepare(list(own.values())), strict=True))
        return {piece: (usable[piece], prepared) for piece, prepared in inputs.items() if prepared is not None}

    def round_prepared(self, matrices: Matrices, prepared: Prepared) -> None:
        """Round the `prepared` pieces with the method, and the other wanted pieces with RTN."""
        self.rtn(matrices, skip=prepared)
        if prepared:
            selection, (moments, inputs) = Selection(matrices, list(prepared)), zip(*prepared.values(), strict=True)
            weights = selection.weights()
            grids = self.grids(selection).for_matrices(weights, importance_of(moments))
            self.keep(selection, grids, self.method.round_stack(weights, inputs, grids))

    def rtn(self, matrices: Matrices, skip: Container[int]) -> None:
        """Round the wanted pieces to nearest, except those in `skip`."""
        if pieces := [piece for piece in self.wanted_pieces(matrices) if piece not in skip]:
            selection = Selection(matrices, pieces)
            weights = selection.weights()
            grids = self.grids(selection).for_matrices(weights, None)
            self.keep(selection, grids, grids.rtn(weights))

    def usable_moments(
        self, matrices: Matrices, moments: Sequence[Moments], checks_overflow: bool = True
    ) -> dict[int, Moments]:
        """Return the moments of the wanted pieces that can be calibrated, and note why the others cannot."""
        weight, wanted, fraction = matrices.weight, self.wanted_pieces(matrices), self.method.settings.fewest_tokens
        # The diagonal is enough to check: no product of two inputs overflows unless the square of one does.
        finite = importance_of(moments).isfinite().all(1).tolist() if checks_overflow else [True] * len(moments)
        usable = {}
        for piece, piece_moments, is_finite in zip(matrices.pieces, moments, finite, strict=True):
            if piece not in wanted:
                continue
            name = matrix_name(weight, piece)
            if piece_moments.tokens < self.fewest_tokens:
                self.note(weight, f"Rounded plainly, because they saw under {fraction:.1%} of the tokens", name)
            elif not is_finite:
                self.note(weight, "Rounded plainly, because their inputs overflowed", name)
            else:
                usable[piece] = piece_moments
                self.note(weight, CALIBRATED)
        return usable

    def wanted_pieces(self, matrices: Matrices) -> list[int]:
        """Return the numbers of the pieces that are still to be rounded."""
        weight = matrices.weight
        return [number for number in matrices.pieces if (weight.id, weight.pieces[number]) in self.wanted]

    def grids(self, selection: Selection) -> Grids:
        """Return the grids on which the output stores these matrices."""
        weight = selection.matrices.weight
        codecs = (self.peaks.codec_for(self.wanted[weight.id, weight.pieces[piece]]) for piece in selection.pieces)
        return grids_of([cast(GridCodec, codec) for codec in codecs], selection.matrices.live.device)

    def keep(self, selection: Selection, grids: Grids, rounded: Rounded) -> None:
        """Store the codes, and replace the running layer's weights by the dequantized values."""
        self.store.add(selection.matrices.weight, selection.pieces, grids.start_packing(rounded))
        if grids.device.type == "cpu":  # No core is free to pack in the background, and waiting codes take memory.
            self.store.wait()
        selection.set_live(rounded.values())

    def note(self, weight: Weight, event: str, name: str | None = None) -> None:
        """Record a finding about a weight, or about its matrix of this `name`."""
        self.findings.add((weight.id, event, name or weight.label))
