"""What each runtime can load, as data, and the checks of a plan against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hubquant.formats.splitting import splitting_notes
from hubquant.model.binding import Binding
from hubquant.model.entries import Checkpoint, Role
from hubquant.model.weights import Weight, group_fused_modules
from hubquant.quants.scheme import Schemes
from hubquant.text import abbreviate, listed, matches


@dataclass(frozen=True)
class Runtime:
    """A program or library that loads one format, with its limits."""

    name: str
    package: str = ""  # The Python module with which hubquant's tests load the output.
    program: str = ""  # The program with which the tests load the output.
    is_loader_tested: bool = False  # The tests run its loader, but not its kernels, which need a GPU.
    is_too_old: bool = False  # The version that the tests install lacks the family.
    check: str = ""  # The check of `hubquant plugins check` that covers this runtime.
    supported_bits: tuple[int, ...] = ()  # Empty if the runtime takes every number of bits that the format has.
    multiple: int = 1  # Both sides of a packed matrix must be multiples of this.
    float_roles: tuple[Role, ...] = ()  # The runtime cannot load modules of these roles packed.
    fuses: bool = False  # The runtime runs some projections as one matrix, and a layer's experts as one kernel.
    nvidia_bits: tuple[int, ...] = ()  # The runtime's kernels for these bits need an NVIDIA GPU.
    splits: bool = False  # The runtime can divide each matrix among GPUs (tensor parallelism).

    @property
    def is_tested(self) -> bool:
        return bool(self.package or self.program or self.is_loader_tested) and not self.is_too_old

    def is_barred(self, binding: Binding, module: str) -> bool:
        """Return whether the family's binding says that this runtime cannot load the module of this id packed."""
        return matches(module, *binding.runtimes.get(self.name, ()))

    def must_stay_float(self, binding: Binding, weight: Weight) -> str | None:
        """Return why this runtime cannot load the module packed, or None if it can."""
        if weight.role in self.float_roles or self.is_barred(binding, weight.id):
            return f"{self.name} does not load them packed"
        if any(side % self.multiple for side in weight.shape[-2:]):
            return f"{self.name} needs both sides to be multiples of {self.multiple}"
        return None

    def obstacles(self, binding: Binding, weights: Sequence[Weight], schemes: Schemes) -> Iterator[str]:
        """Yield each reason why this runtime cannot load these weights in these schemes."""
        packed = [weight for weight in weights if weight.id in schemes]
        used_bits = {schemes[weight.id].bits for weight in packed}
        if self.supported_bits and (unsupported := sorted(used_bits - {*self.supported_bits})):
            yield f"it takes {abbreviate(self.supported_bits, 9)} bits in this format, not {abbreviate(unsupported)}"
        if refused := [weight.label for weight in packed if self.must_stay_float(binding, weight)]:
            yield f"it does not load {abbreviate(refused, 1)} packed"
        groups = group_fused_modules(weights, binding.fused) if self.fuses else {}
        mixed = [name for name, members in groups.items() if len({schemes.get(member.id) for member in members}) > 1]
        if mixed:
            yield f"it fuses {abbreviate(mixed, 1)}, whose parts must share one scheme"


def hardware_notes(runtime: Runtime, checkpoint: Checkpoint, weights: Sequence[Weight], schemes: Schemes) -> list[str]:
    """Return notes on the GPUs that a runtime needs for a plan which it can load."""
    packed = [weight for weight in weights if weight.id in schemes and not schemes[weight.id].mode]
    notes = []
    if bits := sorted({schemes[weight.id].bits for weight in packed} & {*runtime.nvidia_bits}):
        notes.append(f"{runtime.name} needs an NVIDIA GPU for the modules of {listed(bits)} bits.")
    if runtime.splits:
        notes += splitting_notes(runtime.name, checkpoint, weights, schemes)
    return notes
