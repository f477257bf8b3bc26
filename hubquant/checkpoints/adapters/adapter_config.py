"""Reads adapter_config.json as peft, Unsloth or mlx-lm writes it. The file is untrusted, so each value is checked."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from hubquant.checkpoints.file_store import FileStore, download_advice, read_object
from hubquant.errors import InputError, UnsupportedError
from hubquant.records.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hubquant.text import abbreviate, compile_untrusted

PATTERN_SECONDS = 5.0  # The time limit for all regexes in `rank_pattern` or `alpha_pattern`.
_MAX_CONFIG_BYTES, _MAX_PATTERN_LENGTH = 16 << 20, 2000
MLX_WEIGHTS = "adapters.safetensors"
MERGE_IN_PEFT = "Merge the adapter with peft's merge_and_unload(), save the model, and convert that."
MERGE_IN_MLX = "Merge the adapter with `mlx_lm.fuse --dequantize`, and convert the result with --format mlx."
_MERGE_IN_TRAINER = "Merge the adapter in the tool that trained it, save the model, and convert that."
_CONVERT_THE_BASE = "Convert its base, and load the adapter at run time."
# These add virtual tokens, choose among weights for each input, or let layers share weights. peft cannot merge them.
_RUN_TIME_KINDS = re.compile(r"\w*(PROMPT|PREFIX)\w*|P_TUNING|CPT|CARTRIDGE|POLY|XLORA")
_RUN_TIME_KEYS = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_CLASSIFIER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
# peft turns on each variant of LoRA with a key of this form. Matching the form also refuses future variants.
_VARIANT = re.compile(r"use_\w+|\w+_config")
# These variants are supported, or affect only training. Initialisations are checked through `init_lora_weights`.
_KNOWN_VARIANT = re.compile(r"use_(rslora|dora)|(runtime|megatron|velora|eva|loftq|corda|astra|lora_ga)_config")
# Training tools add keys of their own. Most are harmless, but a key with one of these words may change the merge.
_AFFECTS_UPDATE = re.compile(r"layout|order|packing|scal(e|ing)|alpha|rank|transpos|interleav|fused|variant", re.I)
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal")  # Other initialisations change the base's weights.

Rank = Annotated[int, Meta(ge=1, le=1 << 20)]
Alpha = Annotated[float, Meta(gt=-1e30, lt=1e30)]
TokenIds = tuple[Annotated[int, Meta(ge=0)], ...]

# Unsloth packs all experts' columns into one lora_B. These keys record the order of the columns.
LAYOUT_KEY, RECORD_KEY = "lora_B_layout", "unsloth_fused_expert_lora"
GROUPED, RANK_MAJOR, UNRECORDED = "grouped_by_expert", "rank_major", "unrecorded"
ANY_PARAMETER = ""

Layout = Literal["grouped_by_expert", "rank_major"]


class AdapterConfig(Struct, frozen=True):
    """The settings that affect a merge, with peft's names and defaults. hubquant adds the last two fields."""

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
    expert_layouts: dict[str, str] = {}
    is_mlx: bool = False

    def settings(self) -> dict[str, Any]:
        """Return the settings that identify the merge.

        Existing manifests hold a hash of these settings. So hubquant's own fields are included only where they change
        the merge.
        """
        settings = msgspec.structs.asdict(self)
        if GROUPED not in self.expert_layouts.values():
            del settings["expert_layouts"]
        del settings["is_mlx"]
        return settings

    @property
    def merge_remedy(self) -> str:
        """A sentence that tells the user how to merge the adapter without hubquant."""
        if self.is_mlx:
            return MERGE_IN_MLX
        return _MERGE_IN_TRAINER if self.expert_layouts else MERGE_IN_PEFT  # peft knows only one of Unsloth's layouts.

    def ranks_and_scalings(self, names: Iterable[str]) -> dict[str, tuple[int, float]]:
        """Return the rank r and the scaling of each named module: alpha / r, or alpha / sqrt(r) for rsLoRA."""
        names = list(names)
        ranks, alphas = _by_pattern(self.rank_pattern, names), _by_pattern(self.alpha_pattern, names)
        settings = {}
        for name in names:
            rank, alpha = ranks.get(name, self.r), alphas.get(name, self.lora_alpha)
            settings[name] = rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return settings

    def token_ids(self, module: str) -> tuple[int, ...]:
        """Return the ids of the tokens whose rows in a module were trained individually."""
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            matching = (ids for name, ids in indices.items() if module.endswith(name))
            return next(matching, next(iter(indices.values()), ()))  # A tied head follows the embedding.
        return indices

    @property
    def covers_all_layers(self) -> bool:
        """Whether the config certainly targets every layer, so that a layer without an update reveals a wrong base."""
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform is not None:
            return False
        return not any(re.search(r"(^|\.)\d", name) for name in (*self.target_modules, *self.target_parameters))


class _MlxParameters(Struct):
    rank: Rank
    scale: Alpha
    keys: tuple[str, ...] | None = None


class _MlxConfig(Struct):
    lora_parameters: _MlxParameters
    model: str = ""
    fine_tune_type: str = "lora"


def adapter_weights_file(adapter: FileStore) -> str:
    """Return the name of the file that holds the adapter's tensors, which differs between peft and mlx-lm."""
    return MLX_WEIGHTS if MLX_WEIGHTS in adapter.files and ADAPTER_WEIGHTS not in adapter.files else ADAPTER_WEIGHTS


def read_adapter_config(store: FileStore) -> AdapterConfig:
    """Read an adapter's config. Raises InputError if the store holds no adapter, or one that cannot be merged."""
    title = store.origin.title
    if ADAPTER_CONFIG not in store.files:
        subfolders = [file.rpartition("/")[0] for file in store.files if file.endswith(f"/{ADAPTER_CONFIG}")]
        remedy = "Give the folder that peft or mlx-lm saved."
        if subfolders:
            remedy = f"{download_advice(store)}Give one of its subfolders: {abbreviate(subfolders)}."
        raise InputError(f"{title} is no adapter: it has no {ADAPTER_CONFIG}. {remedy}")
    if store.files[ADAPTER_CONFIG] > _MAX_CONFIG_BYTES:
        raise InputError(f"{ADAPTER_CONFIG} of {title} is too large to be a config. Download it again.")
    content = {key: value for key, value in read_object(store, ADAPTER_CONFIG).items() if value is not None}
    is_mlx = "lora_parameters" in content and ("peft_type" not in content or adapter_weights_file(store) == MLX_WEIGHTS)
    if not is_mlx:
        _check_mergeable(content, title)
    if (weights := MLX_WEIGHTS if is_mlx else ADAPTER_WEIGHTS) not in store.files:
        if "adapter_model.bin" in store.files:
            raise UnsupportedError(
                f"The adapter {title} holds only pickled weights (adapter_model.bin), and loading those can run "
                "code. If you trust it, load it with peft and call save_pretrained, which writes safetensors."
            )
        raise InputError(f"The adapter {title} has no {weights}. Download it again.")
    try:
        if is_mlx:
            return _from_mlx(msgspec.convert(content, _MlxConfig, strict=False), title)
        added_fields = {"expert_layouts": _expert_layouts(content, title), "is_mlx": False}
        return msgspec.convert(content | added_fields, AdapterConfig, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{ADAPTER_CONFIG} of {title} has an impossible value ({error}). Mend it.") from error


def _from_mlx(config: _MlxConfig, title: str) -> AdapterConfig:
    """Translate mlx-lm's config into peft's terms."""
    if config.fine_tune_type not in ("lora", "dora"):
        raise UnsupportedError(
            f"The adapter {title} has the fine_tune_type {config.fine_tune_type:.40}, and only LoRA and DoRA are "
            f"merged. {MERGE_IN_MLX}"
        )
    lora = config.lora_parameters
    return AdapterConfig(
        config.model,
        r=lora.rank,
        lora_alpha=lora.scale * lora.rank,
        use_dora=config.fine_tune_type == "dora",
        ensure_weight_tying=True,  # In mlx-lm, a tied head is the embedding's own module.
        target_modules=lora.keys or (),
        is_mlx=True,
    )


def _check_mergeable(content: Mapping[str, Any], title: str) -> None:
    """Raise UnsupportedError unless a peft config describes a kind of LoRA that hubquant can merge."""
    if "peft_type" not in content:
        raise UnsupportedError(
            f"{ADAPTER_CONFIG} of {title} has no peft_type, so neither peft nor mlx-lm saved it. {_MERGE_IN_TRAINER}"
        )
    if (task := content.get("task_type")) in _CLASSIFIER_TASKS:
        raise UnsupportedError(
            f"The adapter {title} makes a classifier or a reward model ({task}), and not a model that generates text. "
            "Convert its base without it."
        )
    kind = str(content["peft_type"]).upper()
    if cause := kind if _RUN_TIME_KINDS.fullmatch(kind) else next(filter(content.get, _RUN_TIME_KEYS), None):
        raise UnsupportedError(f"The adapter {title} cannot be merged into weights ({cause:.40}). {_CONVERT_THE_BASE}")
    if kind != "LORA":
        raise UnsupportedError(
            f"The adapter {title} is of the kind {kind:.40}, and only LoRA is merged. {MERGE_IN_PEFT}"
        )
    if content.get("lora_bias"):
        raise UnsupportedError(
            f"The adapter {title} is a variant of LoRA that is not merged (lora_bias). {MERGE_IN_PEFT} If the base's "
            "modules have no bias, convert the base, and load the adapter at run time."
        )
    for key, value in content.items():
        if not value or key in (*AdapterConfig.__struct_fields__, LAYOUT_KEY, RECORD_KEY):
            continue
        if _VARIANT.fullmatch(key) and not _KNOWN_VARIANT.fullmatch(key):
            raise UnsupportedError(
                f"The adapter {title} is a variant of LoRA that is not merged ({key:.80}). {MERGE_IN_PEFT}"
            )
        if _AFFECTS_UPDATE.search(key):
            raise UnsupportedError(
                f"{ADAPTER_CONFIG} of {title} has the key {key:.80}, which hubquant does not know and which may change "
                f"the merge. {_MERGE_IN_TRAINER} If the key bears only on training, remove it."
            )
    if (init := str(content.get("init_lora_weights", True))).lower() not in _PLAIN_INITS:
        raise UnsupportedError(
            f"The adapter {title} has init_lora_weights {init:.40}, so it was trained on other weights than its "
            f"base's own. {MERGE_IN_PEFT}"
        )


def _by_pattern(pattern: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Map each name to the value of the first key of `pattern` that matches the name's end. The keys are regexes."""
    deadline = time.process_time() + PATTERN_SECONDS
    values: dict[str, Any] = {}
    by_ending: dict[str, list[str]] = {}
    for name in names if pattern else ():
        words = name.split(".")
        for start in range(len(words)):
            by_ending.setdefault(".".join(words[start:]), []).append(name)
    for key, value in reversed(list(pattern.items())):
        # Tools that choose ranks write a plain name for every module. Matching so many keys as regexes would be slow.
        is_plain = re.fullmatch(r"[\w.]+", key) and key in by_ending
        values |= dict.fromkeys(by_ending[key] if is_plain else _names_matching(key, names, deadline), value)
    return values


def _names_matching(key: str, names: list[str], deadline: float) -> list[str]:
    """Return the names whose end matches the regex `key`. Raises InputError if the regex is invalid or too slow."""
    try:
        if len(key) > _MAX_PATTERN_LENGTH:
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


class _UnslothParameter(Struct, forbid_unknown_fields=True):
    layout: Layout | None = field(name=LAYOUT_KEY, default=None)
    num_experts: int = 0  # Not used, but declared so that the key is accepted.


class _UnslothRecord(Struct, forbid_unknown_fields=True):
    layout: Layout | None = field(name=LAYOUT_KEY, default=None)
    a_layout: Literal["grouped_by_expert"] = field(name="lora_A_layout", default="grouped_by_expert")
    parameters: dict[str, _UnslothParameter] = {}


class _UnslothKeys(Struct):
    layout: Layout | None = field(name=LAYOUT_KEY, default=None)
    record: _UnslothRecord | None = field(name=RECORD_KEY, default=None)


def _expert_layouts(content: Mapping[str, Any], title: str) -> dict[str, str]:
    """Return the layouts of lora_B that Unsloth recorded, by the last part of a parameter's name or ANY_PARAMETER.

    Unsloth writes its keys at the top level of the config, and copies them into `auto_mapping`. Older versions wrote no
    keys and could use either layout, so their adapters get UNRECORDED. An adapter from peft has no layouts.
    """
    mapping = content.get("auto_mapping")
    mapping = mapping if isinstance(mapping, dict) else {}
    for section in (content, mapping):
        try:
            keys = msgspec.convert(section, _UnslothKeys)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise UnsupportedError(
                f"{ADAPTER_CONFIG} of {title} gives the experts a layout that hubquant does not know ({error}). "
                f"{_MERGE_IN_TRAINER}"
            ) from error
        record = keys.record or _UnslothRecord()
        layouts: dict[str, str] = {name: entry.layout for name, entry in record.parameters.items() if entry.layout}
        if shared := record.layout or keys.layout:
            layouts[ANY_PARAMETER] = shared
        if layouts:
            return layouts
    return {ANY_PARAMETER: UNRECORDED} if mapping.get("unsloth_fixed") else {}
