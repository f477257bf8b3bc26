"""Copies weight files under new headers, so that a GGUF file gets a new template without being quantized again."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from hubquant.checkpoints.container import Shard
from hubquant.checkpoints.folder import Folder
from hubquant.errors import Outdated
from hubquant.model.entries import Part
from hubquant.model.weights import SCORING_HEAD
from hubquant.output.reconciling.contents import Contents, has_checksums, recorded_header
from hubquant.output.reconciling.reconcile import NewHeader, Wanted
from hubquant.output.staging import refresh_scratch
from hubquant.planning.planner import Plan
from hubquant.progress import Progress
from hubquant.records.checksum import file_checksum
from hubquant.records.files import CONFIG, is_embedding_file, is_vocabulary
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import changed_files, runs_with_other_files
from hubquant.text import abbreviate

_CHUNK_BYTES = 32 << 20  # From a repo, each chunk is one request.


def with_current_headers(
    old: Manifest, draft: Manifest, plan: Plan, place: Contents
) -> tuple[Manifest, dict[str, NewHeader]]:
    """Return a copy's new manifest, and the headers that must change for that copy to match the `draft`.

    A new header means uploading its whole file again. So the headers stay unless a file that runtimes read, the
    template or the `terms` have changed, even if this release would write more keys.
    """
    is_stale = runs_with_other_files(old.provenance, draft.provenance) or old.header_terms not in ("", draft.terms)
    # If the source has changed back, an outdated variant is current again, but the companions are the other version's.
    if not (old.embeds_files and (is_stale or place.interrupted or (old.outdated and old.plan.companions))):
        return old, {}
    files = [file for file in changed_files(old.provenance, draft.provenance) if _chooses_scoring_rows(file)]
    if files and SCORING_HEAD in old.tensors:
        raise Outdated(f"The source changed {abbreviate(files)}, by which the scoring head's rows were chosen.")

    def header_in_place(file: str) -> bytes:
        if not (file in place.files and (header := recorded_header(place.store, file, old.record_of(file)))):
            raise Outdated(f"{file} of {place.title} has changed since it was written.")
        return header

    def check_tensors(file: str, shards: Iterable[Shard]) -> None:
        planned = {tensor.name for shard in shards for placed in shard.contents for tensor in placed.tensors}
        if planned != old.record_of(file).tensors.keys():
            raise Outdated(f"The tensors of {file} do not fit the plan.")

    # The old file's own list of tensors is used, because measuring may have chosen other types than the plan has.
    first = next(iter(old.shards))
    check_tensors(first, plan.artifacts[0].shards)
    before = header_in_place(first)
    headers = {first: NewHeader(plan.layout.container.renewed_header(first, place.files[first], before), len(before))}
    for part in sorted(old.plan.companions.keys() & old.companions.keys()):
        file, shard = old.companions[part].file, plan.layout.companions.get(Part(part))
        check_tensors(file, filter(None, [shard]))
        if shard:
            headers[file] = NewHeader(shard.header, len(header_in_place(file)))

    new = structs.replace(old, header_terms=draft.terms, plan=structs.replace(old.plan, chat=draft.plan.chat))
    changed = {}
    for file, header in headers.items():
        if (checksum := file_checksum(file, header.data)) != old.record_of(file).header_checksums[file]:
            new, changed[file] = new.with_header(file, checksum, len(header.data) - header.old_length), header
    return new, changed


def _chooses_scoring_rows(file: str) -> bool:
    """Whether a reranker's file decides the tokens of its two answers, whose rows become the scoring head."""
    return is_vocabulary(file) or (is_embedding_file(file) and file.endswith(f"/{CONFIG}"))


@contextmanager
def with_new_headers(
    wanted: Wanted, place: Contents, folder: Path, max_disk: str | int | None, progress: Progress
) -> Iterator[Wanted]:
    """Lock `folder`, and yield the artifact with a checked copy of each of the place's files that gets a new header.

    The copies are made in the staging folder, and the place is only read. So a kill at this stage loses nothing.
    """
    purpose = f"A new header for {' and '.join(wanted.headers)}"
    with refresh_scratch(folder, purpose, wanted.rewritten_bytes, max_disk, progress) as scratch:
        for file, header in wanted.headers.items():
            with progress.stage(f"Giving {file} a new header", place.files[file] - header.old_length) as advance:
                _copy_with_header(place, file, header, scratch / file, advance)
            if not has_checksums(Folder(scratch), file, wanted.manifest.record_of(file)):
                raise Outdated(f"{file} of {place.title} has changed since it was written.")
        yield replace(wanted, files={**wanted.files, **{file: scratch / file for file in wanted.headers}})


def _copy_with_header(
    place: Contents, file: str, header: NewHeader, target: Path, advance: Callable[[int], None]
) -> None:
    size = place.files[file]
    with target.open("wb") as copy:
        copy.write(header.data)
        for start in range(header.old_length, size, _CHUNK_BYTES):
            advance(copy.write(place.store.read(file, start, min(_CHUNK_BYTES, size - start)).data))
        copy.flush()
        os.fsync(copy.fileno())  # The copy is about to replace the only file that has these weights.
