"""What each runtime can load, as data, and the check of a plan against it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hubquant.values.architecture import Architecture
from hubquant.values.entries import Part, Role
from hubquant.values.plan import Schemes, Weight
from hubquant.values.sharing import fused_units
from hubquant.values.text import matches, some


@dataclass(frozen=True)
class Runtime:
    """One runtime, for one format."""

    name: str
    tested: bool  # Our tests load output in it. Of the others we have only read the source.
    widths: tuple[int, ...]
    groups: tuple[int, ...] = (32, 64, 128)
    multiple: int = 1  # Both sides of a packed matrix must be multiples of this.
    float_roles: tuple[Role, ...] = ()  # It cannot take these packed.
    mixed: bool = True  # It follows per-module rules.
    fuses: bool = False  # It runs some projections as one matrix, and a layer's experts as one kernel.
    experts: bool = True  # It loads experts at all.
    nvidia_widths: tuple[int, ...] = ()  # Its kernels for these need an NVIDIA GPU.
    splits: bool = False  # It can divide each matrix among GPUs.


# In transformers, embeddings and routers are not linear modules, and nothing else gets packed.
_NOT_LINEAR = (Role.EMBEDDING, Role.TABLE, Role.ROUTER, Role.GATE)
_MLX_WIDTHS, _GPTQ_WIDTHS = (2, 3, 4, 5, 6, 8), (2, 3, 4, 8)

# The first that knows a family is the format's main loader for it.
RUNTIMES = {
    "mlx": (Runtime("mlx-lm", True, _MLX_WIDTHS), Runtime("mlx-vlm", True, _MLX_WIDTHS)),
    "gptq": (
        Runtime("GPTQModel", True, _GPTQ_WIDTHS, multiple=32, float_roles=_NOT_LINEAR),
        Runtime(
            "transformers",
            True,
            _GPTQ_WIDTHS,
            multiple=32,
            float_roles=(*_NOT_LINEAR, Role.HEAD),
            mixed=False,
            experts=False,
        ),
        Runtime("vLLM", False, (4, 8), multiple=32, float_roles=_NOT_LINEAR, fuses=True, splits=True),
    ),
    "auto-round": (
        Runtime("transformers", True, _GPTQ_WIDTHS, multiple=32, float_roles=_NOT_LINEAR),
        Runtime(
            "vLLM",
            False,
            _GPTQ_WIDTHS,
            multiple=32,
            float_roles=_NOT_LINEAR,
            fuses=True,
            nvidia_widths=(2, 3),
            splits=True,
        ),
    ),
}


def formats_for(architecture: Architecture) -> list[str]:
    """The formats whose main loader knows the family. For MLX, either of its loaders will do."""
    return [
        format
        for format, runtimes in RUNTIMES.items()
        if any(runtime.name in architecture.runtimes for runtime in (runtimes if format == "mlx" else runtimes[:1]))
    ]


def is_barred(runtime: Runtime, architecture: Architecture, module: str) -> bool:
    """Whether the architecture says that the runtime cannot take the module of this id packed."""
    return matches(module, *architecture.runtimes.get(runtime.name, ()))


def must_stay_float(runtime: Runtime, architecture: Architecture, weight: Weight) -> str | None:
    """Why the runtime cannot take this module packed, if it cannot."""
    if (weight.module and weight.module.role in runtime.float_roles) or is_barred(runtime, architecture, weight.id):
        return f"{runtime.name} does not load them packed"
    if any(side % runtime.multiple for side in weight.shape[-2:]):
        return f"{runtime.name} needs both sides to be multiples of {runtime.multiple}"
    return None


def obstacles(
    runtime: Runtime, architecture: Architecture, weights: Sequence[Weight], schemes: Schemes
) -> Iterator[str]:
    """Each reason why the runtime cannot load these weights in these schemes."""
    packed = [weight for weight in weights if weight.id in schemes]
    used = {schemes[weight.id] for weight in packed}
    if widths := sorted({scheme.bits for scheme in used} - {*runtime.widths}):
        yield f"it takes {some(runtime.widths, 9)} bits in this format, not {some(widths)}"
    if groups := sorted({scheme.group_size for scheme in used} - {*runtime.groups}):
        yield f"it does not take groups of {some(groups)}"
    if len(used) > 1 and not runtime.mixed:
        yield "it ignores per-module rules, and this model mixes widths or group sizes"
    if not runtime.experts and any(weight.each for weight in weights):
        yield "it does not know this format's experts, and may fill them with random weights"
    if refused := [weight.label for weight in packed if must_stay_float(runtime, architecture, weight)]:
        yield f"it does not load {some(refused, 1)} packed"
    if runtime.name == "mlx-vlm" and architecture.mlx_vlm_head and len({w.id for w in weights}) == len(weights):
        yield "it runs this family only with its vision tower and a tied head"
    if not runtime.mixed and _differs_by_layer(weights, schemes):
        yield "it needs the same modules packed in every layer"
    units = fused_units(weights, architecture.fused) if runtime.fuses else {}
    if split := [name for name, members in units.items() if len({schemes.get(m.id) for m in members}) > 1]:
        yield f"it fuses {some(split, 1)}, whose parts must share one scheme"


def _differs_by_layer(weights: Sequence[Weight], schemes: Schemes) -> bool:
    modules = [weight.module for weight in weights if weight.module and weight.part is Part.TEXT]
    fates = {(module.name.replace(f".{module.layer}.", ".", 1), module.name in schemes) for module in modules}
    return len(fates) > len({kind for kind, _ in fates})
