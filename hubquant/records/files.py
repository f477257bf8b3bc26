"""The files of a model folder, by name."""

import re

from hubquant.text import matches, printable

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
CARD = "README.md"
OLD_CARD = "README.old{}.md"
REPLACED = "replaced"  # The subfolder for files that were in the way of a new conversion.
PLOT = "layers.svg"
SIZES_PLOT = "sizes.svg"  # It depends on the model's siblings, so no manifest lists it.
MANIFEST = "hubquant.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SETTINGS_FILES = ("quantize_config.json", "quantization_config.json")  # GPTQModel's and AutoRound's.

# Side files are listed, not inferred, because they get published: a training folder also holds logs and secrets.
_RUNTIME_FILES = (
    "*tokenizer*.json",
    "*token*.model*",
    "spiece.model",
    "sentencepiece*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "*token_map.json",
    "chat_template*",
    "generation_config.json",
    "*processor_config.json",
)
EMBEDDING_STEPS = "modules.json"  # Lists the steps by which sentence-transformers makes one vector of a text.
_EMBEDDING_FILES = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_\w+_config\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_LEGAL_FILES = ("*license*", "*licence*", "*notice*", "copying*", "*use_policy*", "*use-policy*")


def _at_root(path: str, patterns: tuple[str, ...]) -> bool:
    return "/" not in path and matches(path.lower(), *patterns)


def _is_runtime_file(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    is_template = name.endswith(".jinja") and (not folder or "template" in folder)
    return is_template or _at_root(path, _RUNTIME_FILES)


def is_side_file(path: str) -> bool:
    """Whether a source's file travels with the weights."""
    if path.endswith((".py", ".safetensors")) or printable(path) != path:
        return False
    return _is_runtime_file(path) or is_legal_file(path)


def is_embedding_file(path: str) -> bool:
    """Whether an embedding model needs this file to pool or project its hidden states."""
    return bool(_EMBEDDING_FILES.fullmatch(path))


def is_legal_file(path: str) -> bool:
    return _at_root(path, _LEGAL_FILES) or path.lower().startswith("licenses/")


def is_shard(path: str) -> bool:
    """Whether mlx-lm would load this file. It ignores the index, so a stale shard corrupts the model."""
    return _at_root(path, ("model*.safetensors",))


def is_gguf(path: str) -> bool:
    return path.endswith(".gguf")


def is_set_aside(path: str) -> bool:
    """Whether the file lies in a subfolder where we keep what a conversion has replaced."""
    return bool(re.match(rf"{REPLACED}(\.old)?\d*/", path))


def is_weight_file(path: str) -> bool:
    return is_shard(path) or is_gguf(path)


def is_read_by_runtimes(path: str) -> bool:
    """Whether a side file is one that a model needs in order to run, and not a licence or the like."""
    return _is_runtime_file(path) or is_embedding_file(path) or path.endswith(".py")


def is_model_file(path: str) -> bool:
    """Whether a loader would read this file, so that it cannot stay beside another model."""
    is_template = path == "chat_template.jinja" or matches(path, "additional_chat_templates/*.jinja")
    is_data = path.endswith((".json", ".txt", ".model", ".tiktoken")) and _at_root(path, _RUNTIME_FILES)
    return (
        path in (CONFIG, INDEX, MANIFEST, EMBEDDING_STEPS, *SETTINGS_FILES) or is_shard(path) or is_template or is_data
    )
