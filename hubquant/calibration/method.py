"""`Method`, the base class of all quantization methods, and its settings. This module must not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from hubquant.calibration.batching import SAMPLES, SEQ_LEN
from hubquant.errors import InputError
from hubquant.text import flag_of, whole_number

if TYPE_CHECKING:
    from torch import Tensor

    from hubquant.calibration.grids import Grid, Grids, Rounded
    from hubquant.calibration.loop import Calibration
    from hubquant.calibration.memory_estimates import Estimate, Workload
    from hubquant.calibration.moments import Moments
    from hubquant.calibration.workspace import Activations

CostTable = dict[str, list[float]]  # From --measure: by weight id, the KL divergence that each candidate scheme adds.

AUTO, RTN, IMATRIX, GPTQ = "auto", "rtn", "imatrix", "gptq"
DEFAULT_METHOD = AUTO
_FLAGS = ("calibration", "samples", "seq_len", "iters", "batch_size")


@dataclass(frozen=True)
class MethodSettings:
    """The settings that flags and recipes can give a method.

    - `calibration`: the name of a file or dataset, or the documents themselves. None means the bundled text.
    - `iters`, `batch_size`, `accumulation`: AutoRound takes `iters` steps of `batch_size` × `accumulation` samples.
    - `damping`: what GPTQ adds to a Hessian's diagonal, as a fraction of the diagonal's mean. The damping rises by
      `damping_step` until the Hessian can be factored.
    - `group_aware`: whether GPTQ rounds the most active groups and columns first.
    - `fewest_tokens`: an expert that sees less than this fraction of the tokens uses its layer's statistics.
    """

    measure: bool = False
    calibration: str | tuple[str, ...] | None = None
    samples: int = SAMPLES
    seq_len: int = SEQ_LEN
    iters: int = 200
    batch_size: int = 8
    accumulation: int = 1
    damping: float = 0.05
    damping_step: float = 0.01
    group_aware: bool = True
    fewest_tokens: float = 0.005


def given_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the method's settings out of a command's options, and check them."""
    given = {key: options[key] for key in _FLAGS if options.get(key) is not None}
    for key, value in given.items():
        minimum = 2 if key == "seq_len" else 1
        if key == "calibration":
            given[key] = tuple(value) if isinstance(value, list | tuple) else str(value)
        elif (number := whole_number(value)) is not None and number >= minimum:
            given[key] = number
        else:
            raise InputError(f"{flag_of(key)} {value} is not possible. Use a whole number of {minimum} or more.")
    return given


@dataclass(frozen=True)
class Method:
    """A quantization method, which chooses the code of each weight.

    A subclass needs `name` and `round_matrix`. The built-in methods override `round_stack`, which takes many experts at
    once, and some override `round_layer`.
    """

    settings: MethodSettings = field(default_factory=MethodSettings)

    name: ClassVar[str]
    own_settings: ClassVar[tuple[str, ...]] = ()  # The `settings` that the method reads, besides the common ones.
    calibrated: ClassVar[bool] = True  # Whether the model is run on a calibration text.
    uses_importances: ClassVar[bool] = False  # If True, the shard writer does the rounding, by importances.
    needs_hessian: ClassVar[bool] = False  # If False, only the Hessian's diagonal is collected.
    survives_overflow: ClassVar[bool] = False  # Whether `prepare` gives None for moments that are not finite.
    rounds_codebooks: ClassVar[bool] = False  # Whether the method can work on all of GGUF's codebook types.
    needs_gradients: ClassVar[bool] = False  # Whether output Hessians are computed before the first layer.
    always_measures: ClassVar[bool] = False  # Whether the method implies --measure.

    def __init_subclass__(cls) -> None:
        defined = vars(cls).keys()
        # A subclass that rounds in its own way may break codewords, so it does not inherit `rounds_codebooks`.
        if defined & {"round_matrix", "round_stack", "round_layer"} and "rounds_codebooks" not in defined:
            cls.rounds_codebooks = False

    @property
    def title(self) -> str:
        """The method's name on the model card."""
        return self.name

    @property
    def chooses_codes(self) -> bool:
        """Whether the method runs in the calibration loop, and hands its codes to the writer."""
        return self.calibrated and not self.uses_importances

    def round_matrix(self, weights: Tensor, inputs: Any, grid: Grid) -> Rounded:
        """Round one float32 matrix. `inputs` is what `prepare` returned. Rows must not depend on each other."""
        raise NotImplementedError

    def prepare(self, moments: Moments, group_size: int, note: Callable[[str], None]) -> Any:
        """Precompute what all matrices with these input moments need, or return None to fall back to RTN.

        Call `note` to add a warning about these matrices to the plan's notes.
        """
        return moments

    def prepare_stack(self, moments: Sequence[Moments], group_size: int, note: Callable[[str], None]) -> Sequence[Any]:
        """Call `prepare` for several matrices of one shape, such as a batch of experts."""
        return [self.prepare(matrix_moments, group_size, note) for matrix_moments in moments]

    def round_stack(self, weights: Tensor, inputs: Sequence[Any], grids: Grids) -> Rounded:
        """Call `round_matrix` for several matrices of one shape. The first axis of each tensor is the matrix."""
        from hubquant.calibration.grids import Grid, Rounded

        matrices = zip(weights, inputs, grids.codecs, strict=True)
        return Rounded.stack(
            [self.round_matrix(rows, prepared, Grid(codec, grids.device)) for rows, prepared, codec in matrices]
        )

    def round_layer(self, calibration: Calibration, index: int, states: Sequence[Activations]) -> list[Activations]:
        """Round a layer, and return the `states` for the next layer.

        `states[0]` has the quantized model's hidden states. A method may append more states, such as the source's.
        """
        return [calibration.round_each_matrix(index, states[0])]

    def estimate(self, workload: Workload) -> Estimate:
        """Estimate the memory and disk that the method needs."""
        return workload.rounding(self.needs_hessian)

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy of the method with some settings changed."""
        return replace(self, settings=replace(self.settings, **changes))

    @property
    def used_settings(self) -> tuple[str, ...]:
        """The names of the settings that affect this method's result."""
        return ("calibration", "samples", "seq_len", *self.own_settings, "fewest_tokens") if self.calibrated else ()

    def record(self) -> dict[str, Any]:
        """Return the method's name and the settings that it uses, for the manifest."""
        used = {
            key: value
            for key, value in asdict(self.settings).items()
            if key in self.used_settings and value is not None
        }
        return {"method": self.name, **({"measure": True} if self.settings.measure else {}), **used}
