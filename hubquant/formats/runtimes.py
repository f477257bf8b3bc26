"""What each runtime can load, as data, and the checks of a plan against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hubquant.model.binding import Binding
from hubquant.model.entries import Checkpoint, Role
from hubquant.model.weights import Weight, group_fused_modules
from hubquant.quants.scheme import FP8_BLOCK, GROUP_SIZES, Schemes
from hubquant.text import abbreviate, listed, matches

# Tensor parallelism divides these modules by their inputs, and so by their groups. It divides all others by outputs.
_SPLIT_BY_INPUT = (".o_proj", ".out_proj", ".down_proj", ".w2")


@dataclass(frozen=True)
class Runtime:
    """A program or library that loads one format, with its limits."""

    name: str
    package: str = ""  # The Python module with which hubquant's tests load the output.
    program: str = ""  # The program with which the tests load the output. A runtime with neither is untested.
    is_too_old: bool = False  # The version that the tests install lacks the family.
    check: str = ""  # The check of `hubquant plugins check` that covers this runtime.
    supported_bits: tuple[int, ...] = ()  # Empty if the runtime takes every number of bits that the format has.
    multiple: int = 1  # Both sides of a packed matrix must be multiples of this.
    float_roles: tuple[Role, ...] = ()  # The runtime cannot load modules of these roles packed.
    fuses: bool = False  # The runtime runs some projections as one matrix, and a layer's experts as one kernel.
    nvidia_bits: tuple[int, ...] = ()  # The runtime's kernels for these bits need an NVIDIA GPU.
    splits: bool = False  # The runtime can divide each matrix among GPUs (tensor parallelism).
    halves_groups: bool = False  # The runtime can halve experts' groups to split them, except at `nvidia_bits`.

    @property
    def is_tested(self) -> bool:
        return bool(self.package or self.program) and not self.is_too_old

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
    # A model with an odd number of heads cannot be split over two GPUs at any group size, so it gets no such note.
    if runtime.splits and not checkpoint.text_config.get("num_attention_heads", 0) % 2:
        notes += _uneven_groups(
            runtime, [weight for weight in packed if weight.name.endswith(_SPLIT_BY_INPUT)], schemes
        )
        notes += _uneven_tiles(runtime, [weight for weight in weights if schemes.get(weight.id) == FP8_BLOCK])
    return notes


def _uneven_tiles(runtime: Runtime, weights: Sequence[Weight]) -> Iterator[str]:
    """Yield a note on the first FP8 matrix that cannot be halved into whole tiles."""
    for weight in weights:
        size = weight.columns if weight.name.endswith(_SPLIT_BY_INPUT) else weight.shape[-2]
        is_copied = "_a_proj" in weight.name  # Each GPU gets the whole of latent attention's first projections.
        if size % (2 * FP8_BLOCK.group_size) and not is_copied:
            yield (
                f"{runtime.name} may not split this model over two GPUs with --tensor-parallel-size, because half of "
                f"the {size} rows or columns of {weight.label} is no whole number of tiles. Convert with --preset fp8."
            )
            return


def _uneven_groups(runtime: Runtime, weights: Sequence[Weight], schemes: Schemes) -> Iterator[str]:
    """Yield a note if some module has an odd number of groups, which two GPUs cannot share."""
    uneven = [weight for weight in weights if weight.columns // schemes[weight.id].group_size % 2]
    if not uneven:
        return
    fitting = [size for size in GROUP_SIZES if not any(weight.columns % (2 * size) for weight in weights)]
    # For experts of 4 or 8 bits, vLLM has a second kernel that halves the groups as it loads them.
    can_halve = fitting and runtime.halves_groups
    blocking = [
        weight
        for weight in uneven
        if not (can_halve and weight.expert_name and schemes[weight.id].bits not in runtime.nvidia_bits)
    ]
    example = (blocking or uneven)[0]
    effect = "cannot split this model" if blocking else "falls back to a slower kernel if it splits this model"
    remedy = f"Convert with --group-size {max(fitting)}" if fitting else "Serve it with --pipeline-parallel-size 2"
    yield (
        f"{runtime.name} {effect} over two GPUs with --tensor-parallel-size, because the {example.columns} inputs of "
        f"{example.label} make an odd number of groups of {schemes[example.id].group_size}. {remedy}."
    )
