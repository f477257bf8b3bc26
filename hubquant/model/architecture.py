"""The base class with which a plugin describes a family of models."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hubquant.model.bit_rule import structural_bits
from hubquant.model.entries import Checkpoint, Entry, Module, Role


class Architecture:
    """A description of one family of models. A subclass needs `model_types` and `text`. The rest has defaults."""

    model_types: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()  # If any are named, the family is derived for all other formats.
    # The runtimes that load the family from MLX, GPTQ or AutoRound, each with globs for the modules that it needs in
    # float.
    runtimes: Mapping[str, tuple[str, ...]] = {"mlx-lm": ()}
    # The matrices that servers fuse, each with the sibling projections that it is made of.
    fused: Mapping[str, tuple[str, ...]] = {}
    # The same for the matrices that MLX joins as it loads a model. Their parts must have one scheme.
    mlx_fused: Mapping[str, tuple[str, ...]] = {}
    # Whether transformers obeys `use_bidirectional_attention` in this family. If not, configs get `is_causal: false`.
    reads_bidirectional = False
    # MLX's name for the head, in families where mlx-vlm ties the head by overwriting only its codes. The head's scales
    # must still be in the file, so a model with a vision tower stores its embedding a second time under this name.
    mlx_vlm_head = ""

    def text(self, checkpoint: Checkpoint) -> Iterable[Entry]:
        """List the text model's tensors, in the order in which a token meets them."""
        raise NotImplementedError

    def vision(self, checkpoint: Checkpoint) -> Iterable[Entry]:
        """List the vision tower's tensors. A source must have all of them or none."""
        return ()

    def mtp(self, checkpoint: Checkpoint) -> Iterable[Entry]:
        """List the tensors of the drafter (multi-token prediction). A source must have all of them or none."""
        return ()

    def unfit_runtimes(self, checkpoint: Checkpoint) -> Mapping[str, str]:
        """Return the runtimes that cannot load this config or that compute it wrongly.

        Each runtime maps to a reason, written as a clause that follows "because".
        """
        return {}

    def bits(self, modules: Sequence[Module], bpw: float, widths: Sequence[int]) -> Mapping[str, int]:
        """Choose the bits of each linear module of the text model, by name.

        Each module gets one of `widths`, and the mean over all weights just reaches `bpw`.
        """
        return structural_bits(modules, bpw, widths)

    def own_bits(self, modules: Sequence[Module], width: int) -> Mapping[str, int]:
        """Choose the bits of the modules that bpw does not count: the embedding, lookup tables and the drafter.

        `width` is the number of bits that the rest of the model has.
        """
        sensitive = (Role.ROUTER, Role.GATE, Role.PROJECTION)
        return {module.name: 8 if module.role in sensitive else max(width, 4) for module in modules}

    # The members below bind a family to MLX, GPTQ and AutoRound, through `MlxBinding` and `TransformersBinding`.

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        """Return the name of an entry, or of one of its experts, in the GPTQ and AutoRound formats.

        This is the name in transformers' loaded model, because these formats' loaders skip the usual renamings.
        """
        return name

    def torch_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the config for the GPTQ and AutoRound formats, without quantization settings."""
        return dict(checkpoint.config)

    def mlx_name(self, checkpoint: Checkpoint, name: str) -> str:
        """Return MLX's name for an entry."""
        return name.replace(".experts.", ".switch_mlp.")

    def mlx_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the main model's config for MLX, without quantization settings."""
        return dict(checkpoint.config)

    def mlx_notes(self, checkpoint: Checkpoint) -> Iterable[str]:
        """Return warnings, for the plan and the card, about what MLX's loaders do differently with this model."""
        return ()

    def mlx_drafter_config(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the drafter's config for MLX. Only a family that defines `mtp` needs this."""
        raise NotImplementedError
