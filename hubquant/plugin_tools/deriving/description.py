"""The description of a derived family, as plain data that can be cached, and an `Architecture` built from that data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hubquant.errors import InputError
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding, Difference
from hubquant.model.entries import Checkpoint, Dropped, Entry, Kept, Linear, Part, Role, is_in_tower

LAYER_NUMBER = re.compile(r"\.(\d+)\.")
_ROLES_BY_NAME = {
    r"shared_?(expert|mlp|ffn)|share_expert": Role.SHARED_EXPERT,
    r"linear_attn|mamba|ssm|conv|temporal|(mixer|attn)\.(in|x|dt)_proj": Role.LINEAR_ATTENTION,
    r"attn|attention|mixer\.[qkvo]_proj": Role.ATTENTION,
    r"mlp|ffn|feed_?forward|fc\d": Role.FEED_FORWARD,
}


class Underivable(Exception):
    """The family cannot be derived. The message is a clause that follows "because"."""


@dataclass(frozen=True)
class Description:
    """The derived table of tensors for one source and one output format.

    `order` has the entries' names in the order in which a token meets them. `names` maps an entry's name to the
    format's name, and `live_names` to the name in transformers' loaded model. Both leave out unchanged names.
    `tower` has the tensors of the vision tower, of an audio tower and of their projectors.

    The check adds the rest. `evidence` says what was checked, and `other_runtimes` have passed the same check.
    `differences` says what the runtime computes differently in a long text or with an image.
    """

    format: str
    runtime: str
    config: dict[str, Any]
    linears: tuple[Linear, ...]
    kept: tuple[Kept, ...]
    dropped: tuple[Dropped, ...]
    order: tuple[str, ...]
    names: dict[str, str]
    differences: tuple[str, ...] = ()
    live_names: dict[str, str] = field(default_factory=dict)
    evidence: str = ""
    tower: tuple[Kept, ...] = ()
    other_runtimes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def floats(self) -> tuple[Kept, ...]:
        """The entries that are never quantized, the tower's included."""
        return self.kept + self.tower

    @property
    def entries(self) -> list[Linear | Kept]:
        """The text model's linear and kept entries, in the order in which a token meets them."""
        by_name = {entry.name: entry for entry in self.linears + self.kept}
        return [by_name[name] for name in self.order]


class DerivedArchitecture(Architecture):
    """An architecture whose table comes from a `Description`."""

    runtimes: Mapping[str, tuple[str, ...]] = {}  # `hubquant_bindings` gives the only binding.
    fused = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

    def __init__(self, description: Description) -> None:
        self.description = description
        text = description.config.get("text_config") or description.config
        self.reads_bidirectional = text.get("is_causal") is not False  # Deriving sets `is_causal` where it is needed.

    def text(self, checkpoint: Checkpoint) -> list[Entry]:
        return [*self.description.entries, *self.description.dropped]

    def vision(self, checkpoint: Checkpoint) -> tuple[Kept, ...]:
        return self.description.tower

    def torch_name(self, checkpoint: Checkpoint, name: str) -> str:
        return self.description.live_names.get(name, name)


@dataclass(frozen=True, kw_only=True)
class DerivedBinding(Binding):
    """A binding whose names, config and notes come from a `Description`."""

    description: Description

    @property
    def evidence(self) -> str:
        return self.description.evidence

    def name(self, checkpoint: Checkpoint, name: str) -> str:
        return self.description.names.get(name, name)

    def transform(self, entry: Kept) -> tuple[float, tuple[int, ...]]:
        return entry.mlx_shift, entry.mlx_axes

    def config(self, checkpoint: Checkpoint, part: Part = Part.TEXT) -> dict[str, Any]:
        tower = self.description.tower
        if self.description.runtime == "transformers" and tower and tower[0].name not in checkpoint.tensors:
            raise InputError("transformers runs this family only with its vision tower. Leave out --drop vision.")
        return dict(self.description.config)

    def notes(self, checkpoint: Checkpoint) -> list[str]:
        description = self.description
        return [*filter(None, [self.evidence]), *description.notes, *map(Difference, description.differences)]


def has_tower(tensors: Iterable[str]) -> bool:
    """Return whether any of these tensors belongs to a vision tower."""
    return any(map(is_in_tower, tensors))


def build_description(
    format: str, runtime: str, config: Mapping[str, Any], entries: Sequence[Entry], names: Mapping[str, str]
) -> Description:
    """Build a description with the token embedding first and the head last.

    Within a layer, the entries keep their order. `names` maps each entry's name to the format's name.
    """

    def sort_key(entry: Linear | Kept) -> tuple[int, int]:
        """Order the entries as embedding, tables, layers by number, everything else, and head."""
        if layer := LAYER_NUMBER.search(entry.name):
            return 2, int(layer[1])
        role = entry.role if isinstance(entry, Linear) else None
        return {Role.EMBEDDING: 0, Role.TABLE: 1, Role.HEAD: 4}.get(role or Role.PROJECTION, 3), 0

    ordered = sorted((entry for entry in entries if not isinstance(entry, Dropped)), key=sort_key)
    return Description(
        format,
        runtime,
        dict(config),
        tuple(entry for entry in ordered if isinstance(entry, Linear)),
        tuple(entry for entry in ordered if isinstance(entry, Kept)),
        tuple(entry for entry in entries if isinstance(entry, Dropped)),
        tuple(entry.name for entry in ordered),
        {name: new_name for name, new_name in names.items() if new_name != name},
    )


def with_roles(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries with a role for each `Linear`, judged by its shape and by the words in its name.

    Each `Linear` must come with one of the provisional roles `TABLE`, `ROUTED_EXPERT`, `GATE` and `PROJECTION`.
    """
    linears = [entry for entry in entries if isinstance(entry, Linear)]
    tables = [entry for entry in linears if entry.role is Role.TABLE]
    if not tables:
        raise Underivable("it has no token embedding")
    embedding = min(  # A table whose name says "token" comes first, and then the table with the most rows.
        tables, key=lambda entry: (not re.search(r"(tok(en)?s?|wte|word)\w*$", entry.name), -entry.shape[0])
    )
    expert_counts = {entry.shape[0] for entry in linears if entry.role is Role.ROUTED_EXPERT}

    def role(entry: Linear) -> Role:
        outputs = entry.shape[-2]
        if entry is embedding:
            return Role.EMBEDDING
        if entry.role in (Role.TABLE, Role.ROUTED_EXPERT):
            return entry.role
        if not LAYER_NUMBER.search(entry.name):
            # An embedding may have more rows than the head, for tokens that only stand for images.
            return Role.HEAD if outputs == embedding.shape[0] or entry.name.endswith("lm_head") else entry.role
        if re.search(r"rout|\.gate(\.|$)", entry.name) and (outputs in expert_counts or "rout" in entry.name):
            return Role.ROUTER
        if outputs == 1 or entry.role is Role.GATE:
            return Role.GATE
        return next(
            (role for pattern, role in _ROLES_BY_NAME.items() if re.search(pattern, entry.name)), Role.PROJECTION
        )

    used = [entry for entry in entries if not isinstance(entry, Dropped)]
    dropped = [_mark_tied_head(entry, embedding) for entry in entries if isinstance(entry, Dropped)]
    return [*(replace(entry, role=role(entry)) if isinstance(entry, Linear) else entry for entry in used), *dropped]


def _mark_tied_head(entry: Dropped, embedding: Linear) -> Dropped:
    """Mark a dropped head as a copy of the embedding. A runtime leaves a head out only if the head is tied."""
    is_head = re.search(r"(^|\.)(lm_head|embed_out|output|output_layer)\.weight$", entry.pattern)
    return Dropped(entry.pattern, "tied to the embedding", embedding.name) if is_head else entry
