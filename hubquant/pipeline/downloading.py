"""Finds the source's files that this machine lacks, and downloads them if the Hub cache has room."""

from collections.abc import Iterable, Set

from hubquant.checkpoints.side_files import side_file_names
from hubquant.checkpoints.source import Source
from hubquant.pipeline.writing.resources import (
    download_fits,
)
from hubquant.progress import Progress
from hubquant.records.files import CARD, CONFIG, INDEX
from hubquant.records.results import Origin


def files_holding(source: Source, tensors: Iterable[str]) -> set[str]:
    """Return the source's files that hold the tensors with these names."""
    return {file for name in tensors for file in source.tensors[name].files}


def files_to_download(source: Source, tensors: Set[str], origin: Origin) -> set[str]:
    """Return the files that this machine lacks, among the source's small files and those that hold these tensors."""
    store = source.store
    needed = files_holding(source, tensors)
    needed |= {CONFIG, INDEX, CARD} & store.files.keys()  # With these, the cache holds a source that opens offline.
    return {file for file in (*needed, *side_file_names(store, origin)) if not store.is_local(file)}


def download_if_it_fits(source: Source, tensors: Set[str], origin: Origin, progress: Progress) -> None:
    """Download the files that hold these tensors if the Hub cache has room. Otherwise they are read by range."""
    files, cache = files_to_download(source, tensors, origin), source.store.path
    if download_fits(cache, sum(source.store.files[file] for file in files), cache, 0):
        source.store.fetch(files, progress)
