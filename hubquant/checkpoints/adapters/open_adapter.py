"""Opens a model together with its adapter, as one `Source`."""

import re
from dataclasses import replace

import xxhash

from hubquant.checkpoints.adapters.adapted_source import apply_adapter
from hubquant.checkpoints.adapters.adapter_config import adapter_weights_file, read_adapter_config
from hubquant.checkpoints.adapters.base_check import HUB_ID, check_base_name, is_local_model
from hubquant.checkpoints.adapters.end_token import with_end_token
from hubquant.checkpoints.adapters.lora_factors import AdapterMismatch, classify_tensors
from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.config_sections import quantization_section
from hubquant.checkpoints.file_store import FileStore, open_repo, open_store
from hubquant.checkpoints.source import Source, find_shards, read_source, read_tensors
from hubquant.checkpoints.source_card import read_origin
from hubquant.checkpoints.tensor_names import layer_of
from hubquant.errors import InputError, UnsupportedError
from hubquant.options import Location
from hubquant.progress import Progress
from hubquant.records.files import ADAPTER_CONFIG, CONFIG, INDEX, is_shard
from hubquant.text import abbreviate

_ADAPTER_FILE = re.compile(r"adapter[^/]*\.(safetensors|bin|npz)")
_REVISION = re.compile(r"\w+([./-]\w+)*", re.ASCII)


def open_with_adapter(
    location: Location,
    revision: str | None,
    adapter: Location | None,
    progress: Progress,
    no_adapter: bool | None = None,
) -> Source:
    """Open a source, and merge an adapter into it if there is one. The source may have missing shards.

    If `location` is itself an adapter, the base that its config names is opened too. `no_adapter` is the flag
    --no-adapter, or None for the commands that only measure copies and have no such flag.
    """
    if no_adapter and adapter is not None:
        raise InputError("--adapter merges an adapter, and --no-adapter merges none. Leave out one of the two.")
    store = open_store(location, revision)
    title = store.origin.title
    if is_adapter(store):
        if no_adapter:
            raise InputError(
                f"{title} is an adapter without whole weights, so --no-adapter leaves nothing to convert. Leave out "
                "the flag, or give the adapter's base as SOURCE."
            )
        if adapter is None:
            return with_adapter(open_named_base(store, progress), store)
    if adapter is not None:
        adapter_store = open_store(adapter)
        tuned = with_adapter(store, adapter_store)
        check_base_name(store, adapter_store, progress)
        return tuned
    if no_adapter is False:
        refuse_adapter_beside(store)
    source = read_source(store, whole=False)
    if files := _adapter_weights(store):
        note = (
            f"The adapter beside the weights ({abbreviate(files)}) is not applied. The weights are taken as they are."
        )
        if no_adapter is None:
            progress.warn(f"{note} To merge the adapter, give the source as --adapter too.")
        return replace(source, notes=(*source.notes, note))
    return source


def refuse_adapter_beside(store: FileStore) -> None:
    """Raise UnsupportedError if the store holds both whole weights and an adapter.

    No file says whether the weights are the base or the merged model, and a wrong guess would give the wrong model.
    """
    files = _adapter_weights(store)
    if not files or is_adapter(store):
        return
    find_shards(store)  # If the weights are unreadable, report that first.
    raise UnsupportedError(
        f"{store.origin.title} holds an adapter ({abbreviate(files)}) beside whole weights. If the weights are the "
        "base model, give the source as --adapter too, and the adapter is merged. If the adapter is already merged "
        "into the weights, or you want them without it, give --no-adapter."
    )


def _adapter_weights(store: FileStore) -> list[str]:
    """List the adapter weight files at the top of the store. No loader applies an adapter from a subfolder."""
    return [file for file in store.files if _ADAPTER_FILE.fullmatch(file)]


def is_adapter(store: FileStore) -> bool:
    """Return whether the store holds an adapter and no whole model."""
    has_model = CONFIG in store.files and (INDEX in store.files or any(map(is_shard, store.files)))
    return ADAPTER_CONFIG in store.files and not has_model


def open_named_base(adapter: FileStore, progress: Progress) -> FileStore:
    """Open the base model that the adapter's config names."""
    config = read_adapter_config(adapter)
    name = config.base_model_name_or_path.strip()
    about = f"{adapter.origin.title} is an adapter for {name[:200]!r}"
    remedy = "Give the base as SOURCE, and this as --adapter."
    if is_local_model(adapter, name):
        progress.warn(f"{about}, a folder on this machine. Its model is read, and goes into the output.")
        return open_store(name)
    if not HUB_ID.fullmatch(name) or not _REVISION.fullmatch(config.revision or "main"):
        raise UnsupportedError(f"{about}, which names no model on the Hub. {remedy}")
    try:
        return open_repo(name, config.revision or None)
    except InputError as error:
        raise InputError(f"{about}. {error} If you have a copy: {remedy}") from error.__cause__


def with_adapter(store: FileStore, adapter: FileStore) -> Source:
    """Return the source for the base in `store` with the adapter merged in."""
    config, title, file = read_adapter_config(adapter), adapter.origin.title, adapter_weights_file(adapter)
    if is_adapter(store):
        raise UnsupportedError(
            f"The base {store.origin.title} is itself an adapter, and only one is merged. Give a whole model as "
            f"SOURCE, and {title} as --adapter. If {title} was trained on top of that adapter, first merge that one "
            "into its base with peft's merge_and_unload(), and save the model."
        )
    base = read_source(store, whole=False)
    if method := _quantization_of(base):
        raise UnsupportedError(
            f"The base {store.origin.title} is already quantized ({method}). Give the model that it was made from as "
            f"SOURCE, and {title} as --adapter."
        )
    tensors = read_tensors(adapter, [file])
    if not tensors:
        raise InputError(f"{file} of {title} holds no tensors. Save the adapter again.")
    try:
        tuned = apply_adapter(base, classify_tensors(tensors.values(), config), config)
    except AdapterMismatch as mismatch:
        base_name = config.base_model_name_or_path
        named = f" It names the base {base_name[:200]!r}." if base_name else ""
        raise InputError(
            f"The adapter {title} does not fit {store.origin.title}: {mismatch}.{named} Give the model that it was "
            f"trained on. If you did, hubquant cannot merge this adapter. {config.merge_remedy}"
        ) from None

    adapter_source = Source(adapter, config.settings(), tensors, {}, ())
    origin = read_origin(adapter)
    if not origin.repo:
        scalings = config.r, config.lora_alpha, config.use_rslora, config.rank_pattern, config.alpha_pattern
        fingerprint = xxhash.xxh3_64_hexdigest(repr((adapter_source.fingerprint(), scalings)).encode())
        origin = replace(origin, fingerprint=fingerprint)
    return with_end_token(tuned, Overlay(store, adapter, origin, (base.identity, adapter_source.identity)))


def _quantization_of(base: Source) -> str | None:
    """Return the name of the tool that packed the base into codes that hubquant cannot read, or None."""
    method = quantization_section(base.config).get("quant_method")
    is_packed = any(name.endswith((".qweight", ".scales")) and layer_of(name) is not None for name in base.unreadable)
    return str(method or "MLX") if is_packed or method == "bitsandbytes" else None
