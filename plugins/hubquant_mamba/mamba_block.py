"""The Mamba-2 block, which Nemotron-H and Granite 4 share."""

from collections.abc import Iterator
from dataclasses import dataclass

from hubquant.plugin import Entry, Kept, Role
from hubquant_llama import Config, linear

_NO_LIMIT = 1e30  # JSON has no infinity. This number stands in for infinity, and fits in float32.


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    """The sizes of a Mamba-2 block, which each family states under other keys."""

    hidden: int
    inner: int  # The total size of the heads.
    heads: int
    groups: int
    state: int  # The state size of one group.
    kernel: int
    bias: bool
    conv_bias: bool

    def entries(self, block: str) -> Iterator[Entry]:
        """Yield the entries of the block named `block`."""
        conv_dim = self.inner + 2 * self.groups * self.state
        in_rows = self.inner + conv_dim + self.heads
        yield from linear(f"{block}.in_proj", Role.LINEAR_ATTENTION, in_rows, self.hidden, self.bias)
        yield Kept(f"{block}.conv1d.weight", (conv_dim, 1, self.kernel), mlx_axes=(0, 2, 1))
        if self.conv_bias:
            yield Kept(f"{block}.conv1d.bias", (conv_dim,))
        # The recurrence runs in float32, and an error in its decay compounds with every token.
        for name in ("dt_bias", "A_log", "D"):
            yield Kept(f"{block}.{name}", (self.heads,), precise=True)
        yield Kept(f"{block}.norm.weight", (self.inner,))
        yield from linear(f"{block}.out_proj", Role.LINEAR_ATTENTION, self.hidden, self.inner, self.bias)


def time_step_limit(config: Config) -> list[float]:
    """Return the bounds of a time step as plain numbers. transformers saves infinity as a tagged object."""
    bounds = config.get("time_step_limit") or (0.0, _NO_LIMIT)
    return [min(float(bound["__float__"] if isinstance(bound, dict) else bound), _NO_LIMIT) for bound in bounds]
