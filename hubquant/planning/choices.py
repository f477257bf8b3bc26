"""The user's choices of size and precision, parsed from the options, and the presets that plugins add."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import tee
from typing import Any

from hubquant.errors import InputError
from hubquant.model.dtypes import CONFIG_NAMES
from hubquant.model.entries import Module, Role
from hubquant.options import Options
from hubquant.quants.scheme import FLOAT, GROUP_SIZES, LOSSLESS, MXFP4, MXFP8, NAMED_PRESETS
from hubquant.text import matches, parse_size, whole_number

_DTYPES = {"bfloat16": "BF16", "bf16": "BF16", "float16": "F16", "fp16": "F16", "f16": "F16"}
_RESERVED = (MXFP4.mode, MXFP8.mode, LOSSLESS)  # A plugin may use other names, but a format's own preset wins.


@dataclass(frozen=True)
class Choices:
    """The checked options that decide a plan. Exactly one of `bpw`, `bits`, `size` and `named` is set.

    `named` is one of the format's presets, such as `mxfp4`. `label` states the target in a form that fits a repo's
    name. `overrides` come from `--set`. `goal` is the flag, such as `--fit 16GB`, from which `size` was computed.
    `dtype` defaults to the source's, and `shard_size` to the format's.

    The `repr` is part of the key by which a stopped run is resumed.
    """

    label: str = "4bit"
    bpw: float | None = None
    bits: int | None = None
    size: int | None = None
    named: str = ""
    overrides: tuple[tuple[str, int | str], ...] = ()
    group_size: int | None = None
    drop: tuple[str, ...] = ()
    shard_size: int | None = None
    dtype: str | None = None
    goal: str = ""

    @property
    def size_flag(self) -> str:
        """The flag that set the size, for messages."""
        return self.goal or f"--size {self.label}"

    @property
    def advice_without_codebooks(self) -> str:
        """The advice that leads to a plan without codebook types, for messages."""
        return f"allow more than {self.size_flag}" if self.size else "choose a preset without codebooks, such as Q2_K"

    def options(self) -> Options:
        """Return the options that give these choices, without the options that are at their defaults."""
        size = str(self.size) if self.goal else self.label
        options: Options = {"size": size} if self.size else {"preset": self.label}
        if self.overrides:
            options["set"] = [f"{pattern}={bits}" for pattern, bits in self.overrides]
        if self.group_size:
            options["group_size"] = self.group_size
        if self.dtype:
            options["dtype"] = CONFIG_NAMES[self.dtype]
        if self.drop:
            options["drop"] = list(self.drop)
        if self.shard_size:
            options["shard_size"] = self.shard_size
        return options


def parse_choices(options: Options, named: Iterable[str] = NAMED_PRESETS, others: Iterable[str] = ()) -> Choices:
    """Parse and check the options. `named` are the formats' presets. An error also lists the `others`."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    group_size, shard_size, overrides = options.get("group_size"), options.get("shard_size"), options.get("set")
    if group_size is not None and whole_number(group_size) not in GROUP_SIZES:
        raise InputError(f"--group-size {group_size} is not possible. Use 32, 64 or 128.")
    if isinstance(overrides, Mapping):
        overrides = [f"{pattern}={bits}" for pattern, bits in overrides.items()]
    return Choices(
        **_parse_target(options, named, others),
        overrides=tuple(map(_parse_override, _as_tuple(overrides))),
        group_size=whole_number(group_size),
        drop=_as_tuple(options.get("drop")),
        shard_size=None if shard_size is None else parse_size(shard_size, "--shard-size"),
        dtype=parse_dtype(options.get("dtype")),
    )


def preset_named(word: object, presets: Iterable[str]) -> str | None:
    """Return the preset that a word names, ignoring letter case and treating underscores as hyphens."""
    spelled = str(word).strip().lower().replace("_", "-")
    return next((name for name in presets if name.lower().replace("_", "-") == spelled), None)


def parse_dtype(name: object) -> str | None:
    """Return safetensors' name for the value of `--dtype`."""
    if name is None:
        return None
    if dtype := _DTYPES.get(str(name).strip().lower().removeprefix("torch.")):
        return dtype
    raise InputError(f"--dtype {name!r} is not possible. Use bfloat16 or float16.")


def _as_tuple(values: Iterable[str] | None) -> tuple[str, ...]:
    """Return a repeatable option's values. Python callers may give a single string."""
    return (values,) if isinstance(values, str) else tuple(values or ())


def _parse_target(options: Options, named: Iterable[str], others: Iterable[str]) -> dict[str, Any]:
    """Parse --preset, --size or --fit into fields of `Choices`.

    For --fit, the size is the whole memory. It is reduced later, when the size of the model's KV cache is known.
    """
    if len(flags := [f"--{key}" for key in ("preset", "size", "fit") if options.get(key) is not None]) > 1:
        raise InputError(f"{flags[0]} and {flags[1]} both set the model's size. Give only one of them.")
    preset = options.get("preset")
    if (size := options.get("size")) is not None:
        return {"size": parse_size(size, "--size"), "label": _size_label(size)}
    if (fit := options.get("fit")) is not None:
        return {
            "size": parse_size(fit, "--fit"),
            "label": f"fit{_size_label(fit)}",
            "goal": f"--fit {_size_label(fit)}",
        }
    word = "4bit" if preset is None else str(preset).strip().lower()
    if match := re.fullmatch(r"(\d{1,3}(?:\.\d{1,12})?)[ -]?bpw", word, re.ASCII):
        return {"bpw": float(match[1]), "label": f"{float(match[1]):.14g}bpw"}
    if match := re.fullmatch(r"(\d{1,3})[ -]?bits?", word, re.ASCII):
        return {"bits": int(match[1]), "label": f"{int(match[1])}bit"}
    searched, listed = tee(named)  # Listing a format's presets may import the format, so the search stops at a match.
    if name := preset_named(word, searched):
        return {"named": name, "label": name}
    raise InputError(
        f"--preset {preset!r} is not a preset. Use a mean such as 2.5bpw, one bit width such as 4bit, "
        f"or one of {', '.join(dict.fromkeys([*listed, *others]))}."
    )


def _size_label(size: object) -> str:
    return str(int(size)) if isinstance(size, float) else "".join(str(size).split())


def _parse_override(text: str) -> tuple[str, int | str]:
    """Parse a --set into its glob and either a number of bits or the name of a GGUF type."""
    if match := re.fullmatch(r"\s*(\S+?)\s*=\s*(?:(\d{1,3})(?:bits?)?|float)\s*", text, re.ASCII):
        return match[1], int(match[2] or FLOAT)
    if match := re.fullmatch(r"\s*(\S+?)\s*=\s*(I?Q\d\w*|MXFP4)\s*", text, re.ASCII | re.IGNORECASE):
        return match[1], match[2].upper()
    raise InputError(
        f"--set {text!r} is not PATTERN=BITS. For example: --set '*.down_proj=6' or --set '*lm_head=float'."
    )


def _built_in_presets() -> Iterator[str]:
    yield from NAMED_PRESETS
    from hubquant.formats.gguf.gguf_format import Gguf  # Imported here, because most presets are found before.

    yield from Gguf.presets


@dataclass(frozen=True)
class Preset:
    """A plugin's preset: the built-in preset `base`, with other bits for some modules.

    `widths` maps a role, or a glob over module names, to bits. 16 means float. The last key that matches wins, and a
    key that matches nothing in a model is ignored.
    """

    name: str
    base: str = "4bit"
    widths: Mapping[Role | str, int] = field(default_factory=dict)
    group_size: int | None = None

    def __post_init__(self) -> None:
        # Hyphens separate the parts of an output's name, and a leading digit is for names such as 4bit and 2.5bpw.
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,23}", self.name):
            raise ValueError(f"the preset name {self.name!r} is not a letter and up to 23 of a-z, 0-9 and _")
        if self.name in _RESERVED:
            raise ValueError(f"the preset name {self.name!r} is built in")
        if not all(isinstance(key, str) and bits in (*range(2, 9), FLOAT) for key, bits in self.widths.items()):
            raise ValueError(f"the widths of the preset {self.name!r} must map roles or globs to 2 to 8, or 16")
        parse_choices({"preset": self.base, "group_size": self.group_size}, _built_in_presets())

    def width(self, module: Module) -> int | None:
        """Return the bits that this preset gives a module, or None if the base preset decides."""
        for key, bits in reversed(list(self.widths.items())):
            is_match = key is module.role if isinstance(key, Role) else matches(module.name, key)
            if is_match:
                return bits
        return None
