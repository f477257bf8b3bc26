"""The base class of every architecture."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hubquant.values.bit_rule import structural_bits
from hubquant.values.entries import Checkpoint, Entry, Module, Role


class Architecture:
    """Describes one family of models. A subclass needs `model_types` and `text`; the rest has defaults."""

    model_types: tuple[str, ...] = ()
    # The runtimes that know the family, each with globs for the modules that it cannot take packed.
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": ()}
    # Sibling projections that servers run as one matrix, under that matrix's name.
    fused: Mapping[str, tuple[str, ...]] = {}
    # Where mlx-vlm ties a head by overwriting its codes, MLX's name for that head. It still needs scales of its own,
    # so a model with a tower stores its embedding a second time under this name.
    mlx_vlm_head = ""

    def text(self, checkpoint: Checkpoint) -> Iterable[Entry]:
        """The text model's tensors, in the order in which a token meets them."""
        raise NotImplementedError

    def vision(self, checkpoint: Checkpoint) -> Iterable[Entry]:
        """The vision tower's tensors. A source may lack all of them, but not some."""
        return ()

    def mtp(self, checkpoint: Checkpoint) -> Iterable[Entry]:
        """The drafter's tensors. A source may lack all of them, but not some."""
        return ()

    def bits(self, modules: Sequence[Module], bpw: float, widths: Sequence[int]) -> Mapping[str, int]:
        """One of `widths` for each of the text model's linear modules, by name, with a mean that just reaches `bpw`."""
        return structural_bits(modules, bpw, widths)

    def own_bits(self, modules: Sequence[Module], width: int) -> Mapping[str, int]:
        """Widths for the modules that bpw does not count (embedding, tables, drafter), in a model of that width."""
        return {m.name: 8 if m.role in (Role.ROUTER, Role.GATE, Role.PROJECTION) else max(width, 4) for m in modules}

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        """What the GPTQ and AutoRound formats call an entry, or one of its experts.

        It is the name in transformers' live model, because their loaders do not apply the usual renamings.
        """
        return name

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The config for the GPTQ and AutoRound formats, without its quantization settings."""
        return dict(checkpoint.config)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        """What MLX calls an entry."""
        return name.replace(".experts.", ".switch_mlp.")

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The main model's config for MLX, without its quantization settings."""
        return dict(checkpoint.config)

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterable[str]:
        """Warnings, for the plan and the card, about what MLX's loaders do differently with this model."""
        return ()

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The drafter's config for MLX. Needed only beside `mtp`."""
        raise NotImplementedError
