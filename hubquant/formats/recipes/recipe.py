"""A recipe in the form that all dialects share, and the matching of its rules against module names."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from hubquant.calibration.method import MethodSettings
from hubquant.errors import InputError
from hubquant.quants.scheme import Scheme
from hubquant.text import compile_untrusted

if TYPE_CHECKING:
    import regex

    from hubquant.formats.recipes.dialect import Dialect

Content = Mapping[str, Any]  # A JSON object.
SECONDS_PER_REGEX = 1.0  # Real regexes take milliseconds on the largest models.
SECONDS_PER_RECIPE = 20.0
_LITERAL = re.compile(r"\^?((?:\w|\\?\.)+)\$")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")


class Match(Enum):
    """How a rule's pattern is compared with a module's name."""

    EXACT = auto()
    START = auto()  # A regex, anchored at the start of a name.
    ANYWHERE = auto()  # An exact name if a module has that name, and otherwise a regex that may match anywhere.


@dataclass(frozen=True)
class Rule:
    """One entry of a recipe. `key` is spelled as in the file. A `scheme` of None means float."""

    key: str
    pattern: str
    match: Match
    scheme: Scheme | None


Matches = Mapping[Rule, Sequence[str]]  # The names that each rule matches.


@dataclass(frozen=True)
class RecipeMethod:
    """The method that a recipe asks for: the `stated` one if there is one, or else any that its dialect implies."""

    stated: object = None
    implied: str | None = None
    settings: MethodSettings = field(default_factory=MethodSettings)


@dataclass(frozen=True)
class Recipe:
    """Rules that give modules their schemes. If several rules match, an exact rule wins, and otherwise the first.

    `base` is the scheme of the modules that no rule names. If there are `blocks` (name prefixes), `base` applies only
    within them. If `only` has names, the other modules of a block stay float. `content` is the JSON object that the
    recipe was read from. hubquant.json also gives `options`, and the `label` of its preset.
    """

    dialect: "Dialect"
    format: str
    rules: tuple[Rule, ...]
    base: Scheme | None = None
    blocks: tuple[str, ...] = ()
    method: RecipeMethod = field(default_factory=RecipeMethod)
    notes: tuple[str, ...] = ()
    content: Content = field(default_factory=dict)
    title: str = ""
    only: tuple[str, ...] = ()
    options: Content = field(default_factory=dict)
    label: str | None = None


def commonest(schemes: Iterable[Scheme]) -> Scheme:
    """Return the most frequent scheme. As a recipe's base, it leaves the fewest modules to list."""
    return Counter(schemes).most_common(1)[0][0]


class ModuleNames:
    """The names of a model's modules in one tool's spelling, against which rules are matched within a time limit."""

    def __init__(self, names: Sequence[str]) -> None:
        self.all = dict.fromkeys(names)
        # A layer may have 256 experts. A regex without an expert's number is tried only on the first expert.
        self.by_first_expert: dict[str, list[str]] = {}
        for name in names:
            self.by_first_expert.setdefault(_EXPERT_NUMBER.sub("0", name), []).append(name)
        self.joined = "\n".join(self.by_first_expert)
        self.deadline = time.process_time() + SECONDS_PER_RECIPE

    def is_exact(self, rule: Rule) -> bool:
        """Return whether the rule's pattern is a whole name rather than a regex."""
        return rule.match is Match.EXACT or (rule.match is Match.ANYWHERE and rule.pattern in self.all)

    def matched_by_each(self, recipe: Recipe) -> Matches:
        """Return the names that each rule of the recipe matches."""
        return {rule: self.matched_by(rule) for rule in recipe.rules}

    def matched_by(self, rule: Rule) -> list[str]:
        """Return the names that a rule matches. Refuse a regex that takes too long."""
        literal = _LITERAL.fullmatch(rule.pattern) if rule.match is Match.START else None
        if literal or self.is_exact(rule):
            name = literal[1].replace("\\", "") if literal else rule.pattern
            return [name] if name in self.all else []
        if re.fullmatch(r"[\w.]+", rule.pattern) and _EXPERT_NUMBER.sub("0", rule.pattern) not in self.joined:
            return []  # A plain name from another model is not compiled, because a recipe may have thousands.
        compiled = _compile(rule)
        find = compiled.match if rule.match is Match.START else compiled.search
        names_expert_numbers = re.search(r"experts.*(\d|\\d[^+*])", rule.pattern)
        deadline = min(time.process_time() + SECONDS_PER_REGEX, self.deadline)
        matched = []
        try:
            for first_expert, members in self.by_first_expert.items():
                if (seconds_left := deadline - time.process_time()) <= 0:
                    raise TimeoutError
                if names_expert_numbers:
                    matched += [name for name in members if find(name, timeout=seconds_left / len(members) + 0.01)]
                elif find(first_expert, timeout=seconds_left):
                    matched += members
        except TimeoutError:
            raise InputError(
                f"The regex in the key {rule.key!r} takes too long: the limit is {SECONDS_PER_REGEX:g} s for one and "
                f"{SECONDS_PER_RECIPE:g} s for all. Remove repeats within repeats, or name the modules."
            ) from None
        return matched


def winning_rules(recipe: Recipe, names: ModuleNames, matches: Matches) -> dict[str, Rule]:
    """Return the rule that wins for each name that some rule matches."""
    ordered = sorted(recipe.rules, key=lambda rule: not names.is_exact(rule))
    return {name: rule for rule in reversed(ordered) for name in matches[rule]}


def _compile(rule: Rule) -> "regex.Pattern[str]":
    try:
        return compile_untrusted(rule.pattern)
    except ValueError as error:
        raise InputError(f"The key {rule.key!r} is not a valid regex: {error}. Mend it.") from error
