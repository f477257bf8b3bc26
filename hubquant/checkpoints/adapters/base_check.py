"""Checks that a model is the base that an adapter was trained on."""

import os
import re
from dataclasses import dataclass

from hubquant.checkpoints.adapters.adapter_config import read_adapter_config
from hubquant.checkpoints.file_store import FileStore, open_store
from hubquant.checkpoints.folder import Folder
from hubquant.checkpoints.source import read_source
from hubquant.errors import InputError
from hubquant.progress import Progress
from hubquant.records.files import ADAPTER_CONFIG, CONFIG, MODEL_NAMES

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Words that a re-upload or a quantized copy adds to a model's name.
_COPY_WORDS = re.compile(
    r"(?<![a-z0-9])(meta|unsloth|bnb|mlx|dwq|[2-8]-?bit|int[48]|b?fp?16|fp8|mxfp4|awq|gptq|hf)(?![a-z0-9])",
    re.IGNORECASE,
)
# In a subfolder with such a name, the model is named after the parent folder. `hf` is normalized to the empty name.
_SUBFOLDER = re.compile(r"(models?|weights|main|master|latest|transformers|pytorch|safetensors|v?\d+)?")
# Folder names that training tools and platforms use for any model, as in /workspace/base_model.
_GENERIC_NAME = re.compile(r"(base|models?|weights|pretrained|checkpoint|final|merged|outputs?|input|local|dir|\d)*+")
_SIZE = re.compile(r"\d[\d.x]{0,8}[bm](?![a-z])", re.IGNORECASE)
_TUNING = re.compile(r"(?<![a-z])(instruct|chat)(?![a-z])", re.IGNORECASE)
_IN_HUB_CACHE = re.compile(r"models--([^/]+?)--([^/]+)/snapshots")


def check_base_name(base: FileStore, adapter: FileStore, progress: Progress) -> None:
    """Raise InputError if the adapter was trained on a different base, judged by weights or else by names.

    Shapes cannot reveal this mistake, because an adapter fits every model that has its base's shapes.
    """
    if (base.origin, base.path.resolve()) == (adapter.origin, adapter.path.resolve()):
        return  # The adapter was saved beside these weights.
    named = read_adapter_config(adapter).base_model_name_or_path.strip()[-1000:]
    is_folder = is_local_model(adapter, named)
    if not named or (is_folder and base.path.is_dir() and base.path.samefile(named)):
        return
    fault, given = f"The adapter {adapter.origin.title} was trained on {named[:200]!r}", base.origin.repo or base.path
    remedy = f"set {_base_key(adapter)} to {str(given)!r} in {ADAPTER_CONFIG}, in a local copy of the adapter"
    is_same = _has_same_weights(base, named) if is_folder else None
    if is_same:
        return
    reason = "which has other weights"
    if is_same is None:
        is_hub_id = not is_folder and "/" in named and bool(HUB_ID.fullmatch(named))
        # An organisation is not called `models`, and a model on the Hub is not called `main`.
        is_hub_id = is_hub_id and not _is_generic_name(named.split("/")[0]) and not named.endswith(("/main", "/hf"))
        expected = _parse_base_name(named, is_hub_id)
        actual = _parse_base_name(base.origin.repo or os.path.abspath(base.path), bool(base.origin.repo))  # noqa: PTH100
        if expected.matches(actual) or (is_hub_id and expected.name == base.origin.name):
            return
        if not expected.is_specific and not is_folder:
            progress.warn(f"{fault}, which names no model, so check that this was {base.origin.title}.")
            return
        reason = "as far as their names tell"
        if expected.is_specific and not base.origin.repo:
            remedy = f"rename its folder to {expected.without_copy_words()[:200]!r}, or give a link with that name"
    raise InputError(
        f"{fault}, and not on {given}, {reason}. Give that model as SOURCE. If {given} is the base that you mean, "
        f"{remedy}."
    )


def _has_same_weights(base: FileStore, folder: str) -> bool | None:
    """Return whether the base has the same weights as a local folder.

    Return None if their bytes cannot be compared, as when one is quantized or has a different dtype.
    """
    if not isinstance(base, Folder):
        return None
    try:
        sources = read_source(base, whole=True), read_source(open_store(folder), whole=True)
    except InputError:
        return None
    dtypes = [{tensor.dtype for tensor in source.tensors.values()} for source in sources]
    is_quantized = any(source.config.get(key) for source in sources for key in ("quantization", "quantization_config"))
    if is_quantized or dtypes[0] != dtypes[1] or sources[0].tensors.keys() != sources[1].tensors.keys():
        return None
    return sources[0].fingerprint() == sources[1].fingerprint()


def _base_key(adapter: FileStore) -> str:
    """Return the key of adapter_config.json that names the base."""
    return "model" if read_adapter_config(adapter).is_mlx else "base_model_name_or_path"


def is_local_model(adapter: FileStore, name: str) -> bool:
    """Return whether the adapter's base `name` is a local model. This is never true for an adapter from the Hub."""
    # Unlike pathlib, os.path does not raise for a name that is no valid path.
    return bool(not adapter.origin.repo and name and os.path.isfile(os.path.join(name, CONFIG)))  # noqa: PTH113, PTH118


@dataclass(frozen=True)
class _BaseName:
    """A model's name, taken from a path or a Hub id.

    `owner` is the organisation or the parent folder. `is_specific` is False for a name that any model could have.
    """

    name: str
    owner: str
    is_specific: bool

    def matches(self, other: "_BaseName") -> bool:
        """Return whether the two names stand for one model, ignoring case, punctuation and words such as `4bit`."""
        return _normalized(self.name) in other._spellings() or _normalized(other.name) in self._spellings()

    def without_copy_words(self) -> str:
        """Return the name without words such as `4bit`, to suggest for a folder of unquantized weights."""
        return re.sub(r"([-_])[-_]+", r"\1", _COPY_WORDS.sub("", self.name)).strip("-_") or self.name

    def _spellings(self) -> set[str]:
        """Return the normalized name with and without its organisation, which some tools add, as in Qwen_Qwen3-8B."""
        spellings = {self.name, f"{self.owner}-{self.name}"}
        if split := re.fullmatch(r"(.+?)(--|_+)([a-zA-Z].*)", self.name):
            organisation = _normalized(split[1])
            if split[2] == "--" or organisation.removesuffix("ai") in ("", *MODEL_NAMES):
                spellings.add(split[3])
        return set(map(_normalized, spellings))


def _parse_base_name(location: str, is_hub_id: bool = False) -> _BaseName:
    """Take a model's name from a Hub id, or from the innermost folder of a path that has a meaningful name."""
    location = location.replace("\\", "/")
    if cached := _IN_HUB_CACHE.search(location):
        return _BaseName(cached[2], cached[1], True)
    folders = [part for part in location.split("/") if part.strip(".")] or [location]
    if is_hub_id:
        return _BaseName(folders[-1], "".join(folders[:-1]), True)
    *above, name = [part for part in folders if not _SUBFOLDER.fullmatch(_normalized(part))] or folders[-1:]
    if above and (_is_generic_name(name) or _SIZE.match(name)):  # As in my-run/checkpoint-500, or Kaggle's gemma/7b-it.
        name = f"{above.pop()}-{name}"
    # A folder further up may be the user's home, so its name counts only if it looks like a model's.
    is_specific = not _is_generic_name(folders[-1]) or bool(_SIZE.search(name) or _TUNING.search(name))
    return _BaseName(name, "".join(above[-1:]), is_specific)


def _is_generic_name(folder: str) -> bool:
    """Return whether any model's folder could have this name, as with `checkpoint-500` or `base_model`."""
    return bool(_GENERIC_NAME.fullmatch(_normalized(folder)) or _SUBFOLDER.fullmatch(_normalized(folder)))


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", _COPY_WORDS.sub("", name.lower()))
