"""Every step of the pipeline that writes to the Hub, or reads back what was written there.

This module loads the Hub's client, which is slow to import. So the rest of the package never imports it at the top,
and calls `pipeline.pushing.NAME` instead, which imports this module on first use.
"""

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from hubquant.checkpoints import hub_calls
from hubquant.checkpoints.adapters.overlay import Overlay
from hubquant.checkpoints.file_store import FileStore, open_repo
from hubquant.checkpoints.hub_repo import find_repo
from hubquant.checkpoints.side_files import side_file_names
from hubquant.checkpoints.source_card import read_origin
from hubquant.checkpoints.source_hashes import hash_tree
from hubquant.errors import HubquantError, HubRefusedError, InputError
from hubquant.output.generated_files import card_files
from hubquant.output.integrity import StoredArtifact, check_structure, open_outputs
from hubquant.output.new_headers import with_new_headers
from hubquant.output.publishing.collection import link_published
from hubquant.output.publishing.commit import publish
from hubquant.output.publishing.side_branch import (
    UploadedShards,
    missing_shard_error,
    read_or_create_on_branch,
    receipts_on_branch,
    remove_branch,
    upload_shard,
    uploaded_shards,
)
from hubquant.output.publishing.targets import Destination, Target, prepare_targets
from hubquant.output.reconciling.contents import Contents, repo_contents
from hubquant.output.reconciling.permission import Intent
from hubquant.output.reconciling.reconcile import Wanted
from hubquant.pipeline.evaluation_request import RUINED_KL
from hubquant.pipeline.planned import PlannedConversion
from hubquant.pipeline.sinks import Sink
from hubquant.pipeline.writing.tasks import ShardTask
from hubquant.progress import Progress
from hubquant.records.files import CONFIG, IMATRIX_FILE, INDEX, SETTINGS_FILES
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import Provenance
from hubquant.records.receipt import Receipt, Uploaded
from hubquant.records.results import Origin, Published
from hubquant.text import abbreviate
from hubquant_cards import ruin_warning

if TYPE_CHECKING:
    from hubquant.pipeline.active_conversion import ActiveConversion

# Lists the edited files that a folder has pushed, so that undoing an edit there also undoes it on the Hub.
_PUSHED_EDITS = ".hubquant-pushed-edits"


# Before a conversion.


def destination_from_flags(repo: str | None, private: bool | None, force: bool) -> Destination:
    """Return the destination that `--repo`, `--private` and `--force` describe."""
    return Destination(repo, private, Intent.of(force))


def find_published(planned: PlannedConversion, destination: Destination) -> list[Contents]:
    """Return the contents of each artifact's repo, up to the first repo that does not exist."""
    main_repo = destination.repo_for(planned.report.name)
    names = [f"{main_repo}-{artifact.folder}" if artifact.folder else main_repo for artifact in planned.plan.artifacts]
    return [repo_contents(repo) for repo in takewhile(bool, map(find_repo, names)) if repo]


def manifest_of(repo: str) -> Manifest | None:
    """Return a repo's manifest, or None if there is no such repo or manifest."""
    return repo_contents(found).manifest if (found := find_repo(repo)) else None


def repos_beginning_with(start: str) -> list[str]:
    """List the repos of one namespace whose ids begin with `start`."""
    namespace, _, name = start.partition("/")
    with suppress(HubRefusedError):  # A token may be limited to some repos.
        models = hub_calls.call(
            lambda: list(hub_calls.api().list_models(author=namespace, search=name.strip("-"))), namespace
        )
        return sorted(model.id for model in models if model.id.lower().startswith(start.lower()))
    return []


def open_repos(planned: PlannedConversion, backend: str, destination: Destination, progress: Progress) -> list[Target]:
    """Check and create the repos of a conversion that has not begun."""
    drafts = [Wanted(manifest, card_files(manifest)) for manifest in planned.manifests(backend).values()]
    return prepare_targets(drafts, destination, progress)


# Relayed conversions, whose shards wait on a side branch of the repo.


def uploaded_receipts(planned: PlannedConversion, destination: Destination) -> Iterator[Receipt]:
    """Yield the receipts that stopped runs have left on the main model's side branch."""
    return receipts_on_branch(destination.repo_for(planned.report.name), planned.variant)


def discard_uploaded(run: "ActiveConversion") -> None:
    """Delete the conversion's side branches, with the shards on them."""
    for target in run.targets:
        remove_branch(target.repo, run.planned.variant)


def relay_shard(task: ShardTask, receipt: Receipt, progress: Progress) -> None:
    """Upload a finished shard with its receipt to the side branch, and delete both from the disk."""
    assert task.repo
    upload_shard(task.repo, task.variant, task.path, receipt)
    task.path.unlink()
    task.receipt_path.unlink()
    progress.say(f"Uploaded {task.shard.file} for {task.repo}")


def find_uploaded(tasks: Sequence[ShardTask]) -> dict[ShardTask, tuple[Receipt, Uploaded]]:
    """Return the tasks whose shards are on their side branches, each with its receipt and its uploaded file."""
    uploaded: dict[ShardTask, tuple[Receipt, Uploaded]] = {}
    for repo, variant in dict.fromkeys((task.repo, task.variant) for task in tasks if task.repo):
        task_by_file = {task.shard.file: task for task in tasks if (task.repo, task.variant) == (repo, variant)}
        shards = uploaded_shards(repo, variant, {file: task.key for file, task in task_by_file.items()})
        uploaded |= {task_by_file[file]: shard for file, shard in shards.items()}
    return uploaded


def open_uploaded(task: ShardTask) -> FileStore:
    """Open the side branch that holds the task's shard, for reading."""
    assert task.repo
    return UploadedShards(task.repo, task.variant)


def cached_on_hub(run: "ActiveConversion", file: str, create: Callable[[], bytes]) -> bytes:
    """Return a file from the conversion's side branch. If the branch lacks it, create it and upload it first."""
    return read_or_create_on_branch(run.targets[0].repo, run.planned.variant, file, create)


def publish_relayed(run: "ActiveConversion", progress: Progress) -> list[Published]:
    """Check the uploaded shards, commit them to main with the small files, and remove the side branches."""
    tasks, small_files = run.tasks(), run.small_files()
    uploaded = find_uploaded(tasks)
    for task in tasks:
        if task not in uploaded or uploaded[task][0].checksums != run.receipts[task.path].checksums:
            raise missing_shard_error(str(task.repo), task.variant, task.shard.file)
    artifacts = []
    for artifact, target in zip(run.planned.plan.artifacts, run.targets, strict=True):
        manifest, files = small_files[artifact.folder]
        in_repo = [task for task in tasks if task.repo == target.repo]
        pending = StoredArtifact(_PendingCommit(target.repo, in_repo, manifest, files), manifest)
        for each in (pending, *pending.companions.values()):
            check_structure(each)
        shards = {task.shard.file: uploaded[task][1] for task in in_repo}
        artifacts.append(Wanted(manifest, {**shards, **files}))
    published = _publish_all(run.targets, artifacts, progress)
    discard_uploaded(run)
    return published


class _PendingCommit(FileStore):
    """The files that a commit is about to publish, for checking their structure. A shard has only its header."""

    def __init__(self, repo: str, tasks: Sequence[ShardTask], manifest: Manifest, files: Mapping[str, bytes]) -> None:
        self.path, self.files, self.origin = Path(repo), manifest.files | manifest.companion_files, manifest.source
        self._contents = {**files, **{task.shard.file: task.shard.header for task in tasks}}

    def read(self, file: str, offset: int, length: int) -> np.ndarray:
        return np.frombuffer(self._contents[file], np.uint8)[offset : offset + length]

    def is_local(self, file: str) -> bool:
        return True


# Finished models.


def publish_converted(targets: Sequence[Target], folder: Path, progress: Progress) -> list[Published]:
    """Publish the model that this run has put into the folder, to the targets that `open_repos` returned."""
    outputs = {(output.manifest.artifact, output.manifest.variant): output for output in open_outputs(folder)}
    artifacts = [
        _files_to_publish(outputs[target.manifest.artifact, target.manifest.variant], progress) for target in targets
    ]
    return _publish_from(folder, targets, artifacts, progress)


def push_folder(
    outputs: Sequence[StoredArtifact],
    folder: Path,
    destination: Destination,
    progress: Progress,
    saw_source: bool,
    coming: Collection[str] = (),
) -> list[Published]:
    """Publish these artifacts of a folder. `saw_source` and `coming` are as in `Wanted`."""
    source_now = None if saw_source else _current_provenance(outputs[0].manifest.source)
    artifacts = [
        replace(_files_to_publish(output, progress), saw_source=saw_source, source_now=source_now, coming=coming)
        for output in outputs
    ]
    return _publish_from(folder, prepare_targets(artifacts, destination, progress), artifacts, progress)


def is_published(made: Manifest, destination: Destination) -> bool:
    """Whether the repo that a main model would go to has the same weights already."""
    repo = find_repo(destination.repo_for(made.name))
    there = repo and repo_contents(repo).variant_named(made.variant)
    return bool(there and there.tensors == made.tensors)


def push_refreshed(
    artifacts: Sequence[Wanted], main_repo: Contents, sink: Sink, max_disk: str | int | None, progress: Progress
) -> list[Published]:
    """Publish new small files and headers for the tensors that the repos already have."""
    assert sink.destination
    targets, (main, *others) = prepare_targets(artifacts, sink.destination, progress), artifacts
    if not main.headers:  # This needs no folder.
        return _publish_all(targets, artifacts, progress)
    with with_new_headers(main, main_repo, sink.folder, max_disk, progress) as rewritten:
        return _publish_all(targets, [rewritten, *others], progress)


def link_repos(model: str, repos: Sequence[str], progress: Progress, is_ladder: bool) -> list[str]:
    """Update the size tables and the collection of a model's repos in each namespace. Return the collections' URLs."""
    return link_published(model, repos, is_ladder, progress).urls


def push_command(path: Path, repo: str | None, private: bool | None, force: bool, *flags: str) -> str:
    """Return the shell command that pushes a folder or file with these flags."""
    words = ["hubquant", "push", str(path)]
    if repo:
        words += ["--repo", repo]
    if private is not None:
        words.append("--private" if private else "--public")
    if force:
        words.append("--force")
    return shlex.join([*words, *flags])


def _publish_all(targets: Sequence[Target], artifacts: Sequence[Wanted], progress: Progress) -> list[Published]:
    """Commit each artifact to its repo. The drafter goes first, so that the main card's link to it always works."""
    published = []
    for target, artifact in reversed(list(zip(targets, artifacts, strict=True))):
        if (evaluation := artifact.manifest.evaluation) and (warning := ruin_warning(asdict(evaluation))):
            progress.warn(f"{target.repo}: {warning} Its card says so. A lower --max-kl would hold it back.")
        published.append(publish(target, artifact, progress))
    return published


def _publish_from(
    folder: Path, targets: Sequence[Target], artifacts: Sequence[Wanted], progress: Progress
) -> list[Published]:
    """Publish a folder's artifacts. A failure tells the user how to push the folder later."""
    try:
        return _publish_all(targets, artifacts, progress)
    except HubquantError as error:
        first, figures = targets[0], filter(None, (artifact.manifest.evaluation for artifact in artifacts))
        flags = [] if all(each.kl < RUINED_KL for each in figures) else ["--no-eval"]  # This push had allowed it.
        command = push_command(folder, first.main_repo, first.private, first.intent is Intent.FORCE, *flags)
        raise type(error)(f"{error} The model is safe in {folder}. To publish it, run: {command}") from error


def _files_to_publish(output: StoredArtifact, progress: Progress) -> Wanted:
    """Return the artifact without the files that an earlier release copied from a training folder by mistake."""
    manifest, folder = output.manifest, output.folder
    allowed = {*side_file_names(folder, manifest.source), CONFIG, INDEX, IMATRIX_FILE, *SETTINGS_FILES}
    if private := [file for file in manifest.file_checksums if file not in allowed and not file.endswith(".py")]:
        progress.warn(f"A push leaves out {abbreviate(private, 8)}, which may be private. `hf upload` can add a file.")
        sizes = {file: size for file, size in manifest.files.items() if file not in private}
        checksums = {file: checksum for file, checksum in manifest.file_checksums.items() if file not in private}
        manifest = structs.replace(manifest, files=sizes, file_checksums=checksums)
    artifact = Wanted.from_folder(StoredArtifact(folder, manifest))

    record = folder.path / _PUSHED_EDITS
    pushed_edits = set(record.read_text().splitlines()) if record.is_file() else set()
    if not (edits := artifact.edits) <= pushed_edits:
        with suppress(OSError):  # Without the record, undoing the edit takes --force.
            record.write_text("\n".join(sorted(pushed_edits | edits)))
    return replace(artifact, pushed_edits=pushed_edits)


def _current_provenance(origin: Origin) -> Provenance | None:
    """Return the commit and hashes that a Hub source has today, or None if it is local or cannot be opened."""
    if not all(part.repo for part in origin.parts):
        return None
    try:
        base, *adapters = (open_repo(part.title, None) for part in origin.parts)
        store = Overlay(base, adapters[0], read_origin(adapters[0])) if adapters else base
        current_origin = read_origin(store)
        return Provenance(current_origin, hash_tree(store, current_origin), {}, None)
    except InputError:
        return None
