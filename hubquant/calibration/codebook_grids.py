"""`Grids` for GGUF's codebook types, whose codes can only be chosen a whole group at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from hubquant.calibration.grids import Grids, Rounded
from hubquant.calibration.transfers import upload
from hubquant.quants.codebook_codec import CodebookBlocks
from hubquant.quants.codec import GridCodec
from hubquant_kernels import CodewordBlock, CodewordGrid, codebook_stacks, sweep_codewords

_WEIGHTS_AT_ONCE = 1 << 20  # A device needs about 300 bytes for each weight that it searches.
_LEAST_IMPORTANCE = 2.0**-30  # Relative to the greatest in a group.
_FLATTENING = 0.7  # Importances are raised to this power, so that one column cannot decide a whole codeword.


@dataclass(frozen=True)
class CodebookGrids(Grids):
    """The codebooks of a stack of matrices. `for_matrices` must be called before a device rounds anything."""

    @cached_property
    def grid(self) -> CodewordGrid:
        """The codebook in the form that the kernels take."""
        return cast(CodebookBlocks, self.codecs[0]).grid

    @property
    def may_form_sink(self) -> bool:
        """Whether the matrices are in one of the first layers, which form the attention sink."""
        return cast(CodebookBlocks, self.codecs[0]).may_form_sink

    @cached_property
    def super_scales(self) -> Tensor:
        """The number of which each group's scale is an odd multiple, as (matrices, groups, rows)."""
        codecs = cast(Sequence[CodebookBlocks], self.codecs)
        by_matrix = [codec.super_scales[0].T for codec in codecs if codec.super_scales]
        return upload(np.stack(by_matrix), torch.float32, self.device)

    def search(self, weights: Tensor, importance: Tensor) -> Rounded:
        if self.device.type == "cpu":
            return super().search(weights, importance)
        groups, relative = weights.unflatten(-1, (-1, self.group)), self._relative_importance(importance)
        values, scales = self._search_groups(groups, relative, self.super_scales.mT[..., None])
        return Rounded(values.add_(self.grid.zero).to(torch.uint8), scales, -self.grid.zero * scales)

    def sweep_groups(
        self, columns: Tensor, weights: Tensor, lazy_update: Tensor, feedback: Tensor, importance: Tensor, gain: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Round a block of GPTQ's sweep, one group after another. The results are those of `Grids.sweep`.

        `columns` says which columns of each matrix the block has. The updated weights are multiplied by `gain`.
        The other arguments are as in `ColumnGroup`.
        """
        size, places = self.group, columns % self.group
        # No column of a group makes up for another, so each is weighted by its diagonal in the group's whole Hessian.
        in_group = feedback.unflatten(1, (-1, size)).unflatten(3, (-1, size)).diagonal(dim1=1, dim2=3).movedim(3, 1)
        diagonals = (in_group.square() * importance.unflatten(1, (-1, size))[..., None]).sum(2)
        importance = self._relative_importance(diagonals.flatten(1)).pow_(_FLATTENING)
        super_scales = self.super_scales.gather(1, (columns[:, ::size, None] // size).expand(-1, -1, weights.shape[2]))
        if self.device.type == "cpu":
            tensors = weights, lazy_update, feedback, places, importance.flatten(1), super_scales
            block = CodewordBlock(*(tensor.numpy().squeeze(0) for tensor in tensors))
            codes, errors, scales = (torch.from_numpy(array[None]) for array in sweep_codewords(self.grid, block, gain))
            return codes, errors, scales, -self.grid.zero * scales

        order = places.argsort(1)[:, None]  # On a device, a block is one group.
        targets = self.updated_weights(weights, lazy_update, feedback).mul_(gain)
        targets = targets.gather(2, order.expand_as(targets))[:, :, None]
        values, scales = self._search_groups(targets, importance.gather(2, order), super_scales.mT[..., None])
        values, scales = values[:, :, 0].mT.gather(1, places[..., None].expand_as(weights)), scales[..., 0].mT
        errors = torch.addcmul(weights, values, scales, value=-1)
        return values.add_(self.grid.zero).to(torch.uint8), errors, scales, -self.grid.zero * scales

    def _search_ranges(self, weights: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
        groups, relative = weights.unflatten(-1, (-1, self.group)), self._relative_importance(importance)[:, None]
        scales = torch.cat([codebook_stacks.fit(self.grid, rows, relative) for rows in _in_parts(groups, groups)], 1)
        return scales, -self.grid.zero * scales

    def _search_groups(self, groups: Tensor, importance: Tensor, super_scales: Tensor) -> tuple[Tensor, Tensor]:
        """Round (matrices, rows, groups, group size) on the device. Return the codewords' values, and the scales."""
        parts = zip(_in_parts(groups, groups), _in_parts(super_scales, groups), strict=True)
        found = [codebook_stacks.search(self.grid, rows, importance[:, None], of_rows) for rows, of_rows in parts]
        values, scales = (torch.cat(tensors, 1) for tensors in zip(*found, strict=True))
        return values, scales

    def _relative_importance(self, importance: Tensor) -> Tensor:
        """Divide each column's importance by the greatest in its group. Return (matrices, groups, group size)."""
        groups = torch.unflatten(importance, 1, (-1, self.group))
        return (groups / groups.amax(2, keepdim=True)).nan_to_num_(1).clamp_(min=_LEAST_IMPORTANCE)


def grids_of(codecs: Sequence[GridCodec], device: torch.device) -> Grids:
    """Return the grids of a stack of matrices, given one codec for each matrix."""
    return (CodebookGrids if codecs[0].is_codebook else Grids)(codecs, device)


def _in_parts(tensor: Tensor, weights: Tensor) -> Sequence[Tensor]:
    """Split a tensor by rows, so that each part covers about `_WEIGHTS_AT_ONCE` of the `weights`."""
    return torch.split(tensor, max(1, _WEIGHTS_AT_ONCE // weights[:, 0].numel()), 1)
