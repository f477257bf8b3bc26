"""Searches codewords as codebooks.py does, but for a stack of matrices, in plain torch on any device.

Weights and importances have a last axis of one group, and their other axes broadcast. No function here synchronizes
with the device.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .codebooks import Codebook, CodewordGrid, Signs

_SIGN_RUN = 8  # With `Signs.EVEN`, each run of this many weights has an even number of minus signs.
_TRIALS_PER_LIST = 3  # This many neighbouring trials share the shortlists of the middle one.


class _Choice(NamedTuple):
    """Each group's codewords, as `values` without their signs. A lower `cost` is better."""

    cost: Tensor
    scale: Tensor
    values: Tensor


def fit(grid: CodewordGrid, weights: Tensor, importance: Tensor) -> Tensor:
    """Return each group's best scale, with a last axis of 1."""
    peak, _, _, scale = _fitted(grid, weights, importance)
    return scale * peak


def search(grid: CodewordGrid, weights: Tensor, importance: Tensor, super_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return the signed values of each group's codewords, and its scale: an odd multiple of its super-scale."""
    peak, magnitudes, signs, fitted = _fitted(grid, weights, importance)
    relative = (super_scales / peak).clamp_(1e-9, 1e9)  # The search works on weights divided by their peak.
    nearest = fitted / (2 * relative) - 0.5
    scales = [relative * (2 * (nearest + move).round_().clamp_(0, grid.most_multiple) + 1) for move in grid.moves]
    best = _best_choice(grid.codebook, magnitudes, importance, scales, refits=False)
    return best.values * signs, super_scales * (best.scale / relative).round_()


def _fitted(grid: CodewordGrid, weights: Tensor, importance: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each group's peak, its weights divided by the peak and by their signs, the signs, and its best scale."""
    book, peak = grid.codebook, weights.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    weights = weights / peak
    guess = weights.square().mean(-1, keepdim=True).sqrt_().mul_(book.guess[0]).add_(book.guess[1])
    signs = _signs(book, weights, importance, guess * book.levels[0])
    magnitudes = weights * signs
    best = _best_choice(book, magnitudes, importance, [guess * factor for factor in grid.factors], refits=True)
    return peak, magnitudes, signs, best.scale


def _signs(book: Codebook, weights: Tensor, importance: Tensor, lowest: Tensor) -> Tensor:
    """Return 1 or -1 for each weight. If a run needs another parity, the weight that costs least gets a wrong sign."""
    if book.signs is Signs.NONE:
        return torch.ones_like(lowest)
    signs = torch.where(weights < 0, -1.0, 1.0)
    if book.signs is Signs.ANY:
        return signs
    magnitudes, runs = weights.abs(), torch.unflatten(signs, -1, (-1, _SIGN_RUN))
    costs = torch.where(magnitudes < lowest, 4 * magnitudes * lowest, (magnitudes + lowest).square()) * importance
    cheapest = costs.unflatten(-1, (-1, _SIGN_RUN)).argmin(-1, keepdim=True)
    return runs.scatter(-1, cheapest, runs.gather(-1, cheapest) * runs.prod(-1, keepdim=True)).flatten(-2)


def _best_choice(
    book: Codebook, magnitudes: Tensor, importance: Tensor, scales: Sequence[Tensor], refits: bool
) -> _Choice:
    """Try each scale, and return the best codewords. With `refits`, a trial is judged at its least-squares scale."""
    shortlists, powers = _tables(book, magnitudes.device)
    vectors, importance = (tensor.unflatten(-1, (-1, len(powers))) for tensor in (magnitudes, importance))
    weighted, best = (vectors * importance)[..., None], None
    for first in range(0, len(scales), _TRIALS_PER_LIST):
        trials = torch.stack(list(scales[first : first + _TRIALS_PER_LIST]))
        positions = (vectors / trials[_TRIALS_PER_LIST // 2, ..., None] - book.levels[0]) / book.step
        points = (positions.round_().clamp_(0, len(book.levels) - 1) * powers).sum(-1).long()
        for table in shortlists:
            listed = table[points]  # (..., vectors, length, shortlist)
            crosses, squares = (listed * weighted).sum(-2), (listed.square() * importance[..., None]).sum(-2)
            chosen = (trials[..., None] / 2 * squares - crosses).argmin(-1, keepdim=True)
            cross, square = (
                sums.expand(len(trials), *sums.shape).gather(-1, chosen).sum(-2) for sums in (crosses, squares)
            )
            tried = (cross / square).clamp_(min=0) if refits else trials
            cost, trial = (tried * (tried / 2 * square - cross)).min(0, keepdim=True)
            chosen = chosen.gather(0, trial[..., None].expand(1, *chosen.shape[1:]))[0]
            values = listed.gather(-1, chosen[..., None].expand(*vectors.shape, 1)).flatten(-3)
            choice = _Choice(cost[0], tried.gather(0, trial)[0], values)
            if best:
                is_better = choice.cost < best.cost
                choice = _Choice(*(torch.where(is_better, *pair) for pair in zip(choice, best, strict=True)))
            best = choice
    assert best
    return best


@cache
def _tables(book: Codebook, device: torch.device) -> tuple[Tensor, Tensor]:
    """Upload the shortlists, and the factors that turn a vector's levels into the number of its lattice point."""
    length = book.codewords.shape[1]
    powers = [float(len(book.levels) ** (length - 1 - place)) for place in range(length)]
    return torch.from_numpy(book.values).mT.float().contiguous().to(device), torch.tensor(powers, device=device)
