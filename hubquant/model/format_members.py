"""The members of an architecture that speak of formats. They are plugin API 1, and keep their meaning."""

from collections.abc import Iterable
from typing import Any

from hubquant.model.entries import Checkpoint


class FormatMembers:
    """A short way to bind a family to MLX, GPTQ and AutoRound. `adapter.py` turns it into bindings."""

    # Where mlx-vlm ties a head by overwriting its codes, MLX's name for that head. It still needs scales of its own,
    # so a model with a tower stores its embedding a second time under this name.
    mlx_vlm_head = ""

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
