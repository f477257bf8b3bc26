"""Downloads a copy that hubquant has published into the Hub's cache, so that `verify` can check it as a folder."""

import re
import shutil
from pathlib import Path

from hubquant.checkpoints.file_store import FileStore, read_file
from hubquant.errors import InputError, VerificationError
from hubquant.options import Location
from hubquant.pipeline.foreign.finding import open_location
from hubquant.progress import Progress
from hubquant.records.files import MANIFEST, is_gguf
from hubquant.records.manifest import parse_manifest
from hubquant.text import abbreviate, format_size

_ON_THE_HUB = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/.+|\w[\w.-]*/[\w.-]+(:[\w.-]+|/.+\.gguf)?")


def downloaded(location: Location, progress: Progress) -> Path:
    """Return the path of a copy's folder, or of one preset's file. A Hub id or URL is downloaded first."""
    path = Path(location).expanduser()
    if not (isinstance(location, str) and _ON_THE_HUB.fullmatch(location)) or path.exists() or path.parent.is_dir():
        return path
    store, wanted = open_location(location)
    if MANIFEST not in store.files:
        raise InputError(f"{location} has no {MANIFEST}, so hubquant did not make it. `hubquant eval` can measure it.")
    manifest = parse_manifest(read_file(store, MANIFEST), f"{MANIFEST} of {location}")
    variants = [
        each for each in manifest.variants if wanted.lower() in ("", each.variant.lower()) or wanted in each.files
    ]
    if not variants:
        presets = abbreviate([each.variant for each in manifest.variants if each.variant], 8) or "none"
        raise InputError(f"{location} names none of the presets in its {MANIFEST} ({presets}). Name one of them.")
    if wanted and (missing := [file for file in variants[0].shards if file not in store.files]):
        raise VerificationError(f"{store.origin.title} lacks {abbreviate(missing)}. Push that preset again.")
    # Of a whole repo, stray weight files and configs are fetched too, because a loader would read them.
    files = {MANIFEST, *manifest.companion_files, *(file for each in variants for file in each.shards)}
    if not wanted:
        files |= {file for file in store.files if not is_gguf(file)}
    folder = _fetch(store, files & store.files.keys(), progress)
    return folder / next(iter(variants[0].shards)) if wanted else folder


def _fetch(store: FileStore, files: set[str], progress: Progress) -> Path:
    """Download the files, and return their folder."""
    size = sum(store.files[file] for file in files if not store.is_local(file))
    cache = next(folder for folder in (store.path, *store.path.absolute().parents) if folder.exists())
    if size > (free := shutil.disk_usage(cache).free):
        raise InputError(
            f"Verifying {store.origin.title} takes a download of {format_size(size)}, and {cache} has "
            f"{format_size(free)} free. Name one GGUF preset after a colon, or set HF_HUB_CACHE to a larger disk."
        )
    store.fetch(files, progress)
    if missing := sorted(file for file in files if not store.is_local(file)):
        raise InputError(
            f"{abbreviate(missing)} is too large to fetch here. Get it with `hf download`, and verify that."
        )
    manifest = store.local_path(MANIFEST)
    assert manifest
    return manifest.parent
