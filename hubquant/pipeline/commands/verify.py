"""The `verify` command, which checks a copy in a folder, or downloads a published copy and checks that."""

import re
from functools import reduce
from pathlib import Path

from hubquant.checkpoints.file_store import FileStore, read_file
from hubquant.errors import InputError, VerificationError
from hubquant.options import Location
from hubquant.output.integrity import StoredArtifact, open_outputs
from hubquant.output.source_checks import open_reference
from hubquant.pipeline.commands.entry_point import entry_point, progress_of
from hubquant.pipeline.foreign.finding import open_location
from hubquant.pipeline.output_checks import Reference, check_outputs, inspect_reference
from hubquant.pipeline.writing.resources import free_bytes
from hubquant.progress import Progress
from hubquant.records.files import MANIFEST, is_gguf
from hubquant.records.manifest import Manifest, parse_manifest
from hubquant.records.results import VerifyReport
from hubquant.text import abbreviate, expand_home, format_size

_ON_THE_HUB = re.compile(r"(https?://)?(www\.)?(huggingface\.co|hf\.co)/.+|\w[\w.-]*/[\w.-]+(:[\w.-]+|/.+\.gguf)?")


@entry_point
def verify(
    folder: Location,
    *,
    source: Location | None = None,
    adapter: Location | None = None,
    progress: Progress | bool | None = None,
    token: str | bool | None = None,
) -> VerifyReport:
    """Raise `VerificationError` unless the copy is sound. The source defaults to its copy in the Hub cache.

    `folder` may also be one GGUF file beside its manifest, or a Hub id with or without a preset after a colon.
    """
    progress = progress_of(progress)

    def source_of(output: StoredArtifact) -> Reference | None:
        # Each artifact names its source, because a separate run may have added the drafter.
        try:
            opened = open_reference(output.manifest.source, source, adapter, progress)
            return inspect_reference(opened, output, progress) if opened else None
        except InputError:
            if source is None and adapter is None:  # The cache holds only a part of the source.
                return None
            raise

    path = _local_path(folder, progress)
    outputs = open_outputs(path) if path.is_dir() else [*map(_without_absent_files, open_outputs(path))]
    return check_outputs(outputs, source_of, None, progress)


def _without_absent_files(output: StoredArtifact) -> StoredArtifact:
    """Leave out the small files that are not there, because a GGUF file runs without them."""
    absent = output.manifest.files.keys() - output.folder.files.keys() - {*output.shards}
    return StoredArtifact(output.folder, reduce(Manifest.without_file, absent, output.manifest))


def _local_path(location: Location, progress: Progress) -> Path:
    """Return the path of a copy's folder, or of one preset's file. A Hub id or URL is downloaded first."""
    path = expand_home(location)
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
    if size > (free := free_bytes(store.path)):
        raise InputError(
            f"Verifying {store.origin.title} takes a download of {format_size(size)}, and the Hub cache has "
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
