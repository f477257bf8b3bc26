"""imatrix: a search of each group's range, weighted by an importance matrix.

For each group of a row w, it looks for the scale and bias that minimize Σⱼ H[j, j] (w[j] - q[j])², where q is the
rounded row and H[j, j] is the sum of squares of input j over the calibration text. That is GPTQ's objective with only
the diagonal of H, so no column corrects another.

The importances come from the unquantized source (`calibration/importance_pass.py`) or from a file, so they serve any
size and format. The shard writer does the search, with `SearchingCodec.search`.
"""

from dataclasses import dataclass
from typing import Any

from hubquant.calibration.memory_estimates import Estimate, Workload
from hubquant.calibration.method import IMATRIX, Method
from hubquant.hooks import hookimpl


@dataclass(frozen=True)
class Imatrix(Method):
    """Rounds by importances. If `--imatrix` gives them, `file` and `file_hash` identify it, and no model is run."""

    file: str = ""
    file_hash: str = ""

    name = IMATRIX
    title = "A range search weighted by activations (imatrix)"
    uses_importances = rounds_codebooks = True

    @property
    def calibrated(self) -> bool:  # type: ignore[override]
        return not self.file

    def record(self) -> dict[str, Any]:
        return super().record() | ({"imatrix": self.file, "imatrix_hash": self.file_hash} if self.file else {})

    def estimate(self, workload: Workload) -> Estimate:
        return workload.collecting_importances()


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Imatrix()]
