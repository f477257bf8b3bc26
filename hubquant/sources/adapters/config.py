"""adapter_config.json. It is a stranger's text, so every value that is used is checked."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from hubquant.errors import InputError, UnsupportedError
from hubquant.json_text import parse_object
from hubquant.records.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hubquant.sources.regexes import compile_untrusted
from hubquant.sources.store import Store, read_file
from hubquant.text import some

PATTERN_SECONDS = 5.0  # For all keys of one pattern. Real ones take milliseconds.
_LARGEST_CONFIG, _LONGEST_KEY = 16 << 20, 2000
_MERGE_IT = "Merge it with peft's merge_and_unload(), save the model, and convert that."
# Variants of LoRA announce themselves by keys of this form, so that new ones are refused too.
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication|lora_bias")
# These are merged here, or bear only on training. Those of an initialisation are judged by `init_lora_weights`.
_KNOWN_VARIANT = re.compile(r"use_(rslora|dora)|(runtime|megatron|velora|eva|loftq|corda|astra|lora_ga)_config")
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")  # The others change the base's own weights.

Rank = Annotated[int, Meta(ge=1, le=1 << 20)]
Alpha = Annotated[float, Meta(gt=-1e30, lt=1e30)]
TokenIds = tuple[Annotated[int, Meta(ge=0)], ...]


class AdapterConfig(Struct, frozen=True):
    """The keys that bear on a merge, with peft's names and defaults."""

    base_model_name_or_path: str = ""
    revision: str | None = None
    r: Rank = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    ensure_weight_tying: bool = False
    target_modules: str | tuple[str, ...] = ()
    exclude_modules: str | tuple[str, ...] = ()
    layers_to_transform: int | tuple[int, ...] | None = None
    target_parameters: tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    trainable_token_indices: TokenIds | dict[str, TokenIds] = ()

    def ranks_and_scalings(self, names: Iterable[str]) -> dict[str, tuple[int, float]]:
        """The rank of each module or parameter, and the factor of its update."""
        names = list(names)
        ranks, alphas = _by_pattern(self.rank_pattern, names), _by_pattern(self.alpha_pattern, names)
        found = {}
        for name in names:
            rank, alpha = ranks.get(name, self.r), alphas.get(name, self.lora_alpha)
            found[name] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return found

    def token_ids(self, module: str) -> tuple[int, ...]:
        """The rows of a module that were trained one by one."""
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            own = (ids for name, ids in indices.items() if module.endswith(name))
            return next(own, next(iter(indices.values()), ()))  # A tied head follows the embedding.
        return indices

    @property
    def covers_all_layers(self) -> bool:
        """Whether it is certain that no layer was left out on purpose."""
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform is not None:
            return False
        return not any(re.search(r"(^|\.)\d", name) for name in (*self.target_modules, *self.target_parameters))


def read_config(store: Store) -> AdapterConfig:
    """Refuses what is no adapter, and an adapter of a kind that cannot be merged here."""
    title = store.origin.title
    if ADAPTER_CONFIG not in store.files:
        inner = [file.rpartition("/")[0] for file in store.files if file.endswith(f"/{ADAPTER_CONFIG}")]
        remedy = f"Give one of its subfolders: {some(inner)}." if inner else "Give what peft's save_pretrained wrote."
        raise InputError(f"{title} is no adapter: it has no {ADAPTER_CONFIG}. {remedy}")
    if store.files[ADAPTER_CONFIG] > _LARGEST_CONFIG:
        raise InputError(f"{ADAPTER_CONFIG} of {title} is too large to be a config. Download it again.")
    content = parse_object(read_file(store, ADAPTER_CONFIG), ADAPTER_CONFIG)
    content = {key: value for key, value in content.items() if value is not None}
    _check_kind(content, title)
    if ADAPTER_WEIGHTS not in store.files:
        if "adapter_model.bin" in store.files:
            raise UnsupportedError(
                f"The adapter {title} holds only pickled weights (adapter_model.bin), and loading those can run "
                "code. Save it as safetensors."
            )
        raise InputError(f"The adapter {title} has no {ADAPTER_WEIGHTS}. Download it again.")
    try:
        return msgspec.convert(content, AdapterConfig, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{ADAPTER_CONFIG} of {title} has an impossible value ({error}). Mend it.") from error


def _check_kind(content: Mapping[str, Any], title: str) -> None:
    if "lora_parameters" in content:
        raise UnsupportedError(f"{title} is an adapter of mlx-lm. Merge it with mlx_lm.fuse, and convert the result.")
    if "peft_type" not in content:
        raise UnsupportedError(f"{ADAPTER_CONFIG} of {title} has no peft_type. Give an adapter that peft saved.")
    if (kind := str(content["peft_type"])).upper() != "LORA":
        raise UnsupportedError(f"The adapter {title} is of the kind {kind:.40}, and only LoRA is merged. {_MERGE_IT}")
    for key, value in content.items():
        if value and _VARIANT.fullmatch(key) and not _KNOWN_VARIANT.fullmatch(key):
            raise UnsupportedError(f"The adapter {title} is a variant of LoRA that is not merged ({key}). {_MERGE_IT}")
    if (start := str(content.get("init_lora_weights", True))).lower() not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"The adapter {title} has init_lora_weights {start:.40}, so it was trained on other weights than its "
            f"base's own. {_MERGE_IT}"
        )


def _by_pattern(pattern: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """For each name, the value of the first key that matches its end. A key is a regex."""
    deadline = time.process_time() + PATTERN_SECONDS
    found: dict[str, Any] = {}
    by_ending: dict[str, list[str]] = {}
    for name in names if pattern else ():
        words = name.split(".")
        for start in range(len(words)):
            by_ending.setdefault(".".join(words[start:]), []).append(name)
    for key, value in reversed(list(pattern.items())):
        # Tools that choose ranks write a plain key for every module, which would take long as regexes.
        is_plain = re.fullmatch(r"[\w.]+", key) and key in by_ending
        found |= dict.fromkeys(by_ending[key] if is_plain else _matching(key, names, deadline), value)
    return found


def _matching(key: str, names: list[str], deadline: float) -> list[str]:
    try:
        if len(key) > _LONGEST_KEY:
            raise ValueError("it is too long")
        compiled, matched = compile_untrusted(rf"(.*\.)?({key})$"), []
        for name in names:
            if (left := deadline - time.process_time()) <= 0:
                raise TimeoutError
            if compiled.match(name, timeout=left):
                matched.append(name)
    except ValueError as error:
        raise InputError(f"{key[:80]!r} in {ADAPTER_CONFIG} is not a valid regex: {error}. Mend it.") from error
    except TimeoutError:
        raise InputError(
            f"The regex {key[:80]!r} in {ADAPTER_CONFIG} takes too long. Remove repeats within repeats, or name the "
            "modules."
        ) from None
    return matched
