"""Refuses a write that would replace a model without the user's consent. A "place" is a folder or a repo."""

from collections.abc import Sequence
from enum import Enum, auto

from hubquant.errors import InputError
from hubquant.output.reconciling.contents import Contents
from hubquant.output.reconciling.variants import has_unknown_template
from hubquant.records.manifest import Manifest
from hubquant.records.provenance import is_same_model
from hubquant.records.results import Origin
from hubquant.text import abbreviate


class Intent(Enum):
    """How much a write to a place may replace."""

    CAREFUL = auto()
    FORCE = auto()  # The user has given --force.
    MIRROR = auto()  # A mirror replaces its own copies as its config says, and nothing else.

    @staticmethod
    def of(force: bool) -> "Intent":
        return Intent.FORCE if force else Intent.CAREFUL


def is_own_place(new: Manifest, existing: Contents) -> bool:
    """Whether the place holds an earlier conversion of the same artifact of the same model."""
    owner = existing.manifest or next(iter(existing.interrupted), None)
    return bool(owner and owner.artifact == new.artifact and is_same_model(owner.source, new.source))


def check_permission(new: Manifest, existing: Contents, displaced: Sequence[Manifest], intent: Intent) -> None:
    """Raise an InputError unless `new` may take the place of the `displaced` conversions."""
    if intent is Intent.MIRROR:
        check_mirror_owns(existing, new.source, new.variant)
        _check_no_foreign_file(new, existing, displaced)
    elif intent is not Intent.FORCE:
        # A new variant replaces at most one old variant, but a format without variants would replace them all.
        displaces_variants = not new.variant and any(each.variant for each in displaced)
        if existing.files and (displaces_variants or not is_own_place(new, existing)):
            other = "repo with --repo" if existing.is_repo else "folder with -o"
            top_level = dict.fromkeys(file.partition("/")[0] for file in existing.files)
            raise InputError(
                f"{existing.title} holds something else ({abbreviate(top_level)}). "
                f"Choose another {other}, or add --force to replace the model files in it."
            )
        if existing.is_repo:
            _check_keeps_calibration(new, existing, displaced)


def check_keeps_template(new: Manifest, existing: Contents) -> None:
    """Refuse to push a folder over a `--chat-template` that the repo was given elsewhere."""
    if existing.is_repo and has_unknown_template(existing.variants, new.variants):
        raise InputError(
            f"{existing.title} has another chat template on record than this folder, and it may be the later one. "
            "Convert with --push and the --chat-template that you want, or add --force to publish the folder's."
        )


def check_mirror_owns(existing: Contents, source: Origin, variant: str) -> None:
    """Refuse a repo unless it is empty or a mirror made it from the same source. A mirror has no `--force`."""
    if not existing.files:
        return
    if not existing.manifest or not any(each.mirror for each in existing.variants):
        fault = "was not made by a mirror"
    elif not is_same_model(existing.manifest.source, source):
        fault = f"is a mirror of {existing.manifest.source.full_title}"
    else:
        for each in existing.variants:
            if not each.mirror and (not variant or variant.lower() == each.variant.lower()):
                raise InputError(
                    f"{existing.title}:{each.variant} was not made by a mirror, and is left alone. Delete that file, "
                    "or remove this preset from the config."
                )
        return
    raise InputError(
        f"{existing.title} {fault}, and is left alone. Give this entry another `repo`, or delete that one."
    )


def _check_no_foreign_file(new: Manifest, existing: Contents, displaced: Sequence[Manifest]) -> None:
    """Refuse to overwrite a GGUF file that another tool has made or changed."""
    taken = (file for file in new.shards if new.variant and file in existing.files)
    if foreign := [file for file in taken if not any(existing.seems_intact(file, old) for old in displaced)]:
        raise InputError(
            f"{existing.title} has {abbreviate(foreign)}, which was not made by a mirror, and is left alone. Delete or "
            "rename that file, or remove this preset from the config."
        )


def _check_keeps_calibration(new: Manifest, existing: Contents, displaced: Sequence[Manifest]) -> None:
    """Refuse to replace a calibration that the user asked for with plain rounding, or with the default's short one.

    Even with a backup tag, downloads would get worse.
    """
    if new.settings.has_asked_for_calibration:
        return
    for old in displaced:
        is_protected = old.is_calibrated and not old.settings.is_default_method
        if is_protected and new.tensors != old.tensors and any(file in existing.files for file in old.shards):
            method = "the default method" if new.settings.is_default_method else "plain rounding"
            raise InputError(
                f"{existing.title_of(old)} holds {old.description}, and {method} would replace it with a worse one. "
                f"Convert with --method {old.settings.method}, choose another repo with --repo, or add --force to "
                "replace it."
            )
