"""A recipe, in one shape for all dialects."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from hubquant.values.method import Method
from hubquant.values.plan import Scheme


class Match(Enum):
    EXACT = auto()
    START = auto()  # A regex, anchored at the start of a name.
    ANYWHERE = auto()  # The name of a module if there is one of that name, and otherwise a regex found anywhere.


@dataclass(frozen=True)
class Rule:
    """`key` is as the file has it. A `scheme` of None means float."""

    key: str
    pattern: str
    match: Match
    scheme: Scheme | None


@dataclass(frozen=True)
class Recipe:
    """Of the `rules` that match a module, an exact one wins, and then the first.

    `base` is for modules that no rule names, within `blocks` (name prefixes) if there are any.
    `content` is the object that all this was read from. If `only` has names, the
    others in a block stay float. Our own manifest also brings `options` and the `label` of its preset.
    """

    dialect: str
    format: str
    rules: tuple[Rule, ...]
    base: Scheme | None = None
    blocks: tuple[str, ...] = ()
    method: Method = field(default_factory=Method)
    notes: tuple[str, ...] = ()
    content: Mapping[str, Any] = field(default_factory=dict)
    title: str = ""
    only: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    label: str | None = None


def widest(schemes: Iterable[Scheme | None]) -> Scheme | None:
    """What OptiQ gives the embedding, which it does not list."""
    return max(filter(None, schemes), key=lambda scheme: (scheme.bits, scheme.group_size), default=None)


def commonest(schemes: Iterable[Scheme]) -> Scheme:
    """As a base setting, it leaves the fewest names to list."""
    return Counter(schemes).most_common(1)[0][0]
