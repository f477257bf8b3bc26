"""Expands a mirror's config into copies, and raises every error that can be found without opening a model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from hashlib import file_digest
from itertools import product
from pathlib import Path
from typing import Any, cast

import msgspec
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from hubquant.calibration.method import Method
from hubquant.checkpoints.source_hashes import hash_json
from hubquant.checkpoints.text_datasets import match_dataset
from hubquant.errors import InputError
from hubquant.mirroring.config import Entry, MirrorConfig, ModelEntry, WatchEntry, keys_of, parse_duration, read_config
from hubquant.model.entries import Part
from hubquant.model.weights import DRAFTER
from hubquant.options import SWITCH, Options, options_of
from hubquant.pipeline.checked_options import CheckedOptions, check_options
from hubquant.pipeline.evaluation_request import EvaluationRequest, requested_evaluation
from hubquant.progress import Progress
from hubquant.records.manifest import MirrorRecord, MirrorSettings
from hubquant.registry import load_plugins
from hubquant.text import expand_home, listed, parse_size

_DEFAULT_REPO = "{model}-{preset}-{format}"
_FILE_OPTIONS = ("recipe", "calibration", "imatrix", "card_template", "chat_template", "eval")


@dataclass(frozen=True)
class Copy:
    """One source in one preset, and the repo that it goes to.

    The copy of a [[watch]] has `{model}` in `source` and `repo`, until `for_model` fills in a name.
    """

    entry: ModelEntry | WatchEntry
    place: str  # The entry's name in messages, such as "[[model]] 2".
    source: str
    repo: str
    options: dict[str, Any]  # The options for `prepare`, and `eval` if it names a text.
    record: MirrorRecord  # The options as the manifest stores them, in a form that is equal on every machine.
    method: Method  # The method that the options ask for, with its defaults filled in.
    max_source_bytes: int | None
    variant: str  # The preset's label if the format keeps several presets in one repo, or else "".
    chat_template: str  # The text that takes the place of the source's template, or else "".
    label: str  # The preset as the repo's name has it.

    def for_model(self, model: str) -> "Copy":
        """Return a [[watch]]'s copy of the model with this name."""
        return replace(self, source=self.source.replace("{model}", model), repo=self.repo.replace("{model}", model))

    @property
    def local_files(self) -> dict[str, str]:
        """The options that name a local file, each with the file's path."""
        paths = {key: str(value) for key, value in self.options.items() if key in _FILE_OPTIONS}
        return {key: path for key, path in paths.items() if Path(path).is_absolute()}

    def with_files(self, contents: Mapping[str, bytes], folder: Path) -> "Copy":
        """Write files that were sent from another machine into `folder`, and return a copy that uses them there."""
        options = dict(self.options)
        for key, file in self.local_files.items():
            if file in contents:
                path = folder / hash_json(file) / Path(file).name
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(contents[file])
                options[key] = str(path)
        return replace(self, options=options)

    @property
    def title(self) -> str:
        return f"{self.repo}:{self.variant}" if self.variant else self.repo

    @property
    def key(self) -> str:
        return key_of(self.repo, self.variant)

    @property
    def licenses(self) -> tuple[str, ...]:
        """The licences that the source may have. An empty tuple allows every licence."""
        return self.entry.licenses if isinstance(self.entry, WatchEntry) else ()

    @property
    def evaluation(self) -> EvaluationRequest | None:
        return requested_evaluation(self.options.get("eval", self.entry.eval), self.entry.max_kl, self.options, True)

    @property
    def revision(self) -> str | None:
        return self.entry.options.get("revision")

    @property
    def adapter(self) -> str | None:
        return _adapter_id(self.entry)

    @property
    def is_drafter(self) -> bool:
        """Whether the copy holds only the drafter, because it drops the text model."""
        return Part.TEXT in self.record.settings.drop

    @property
    def drafter_repo(self) -> str:
        return self.repo if self.is_drafter else f"{self.repo}-{DRAFTER}"

    @property
    def claimed_repos(self) -> list[str]:
        """The repos that the copy may write to, in lower case, because the Hub ignores case."""
        return [self.repo.lower(), self.drafter_repo.lower()]

    def can_share_repo_with(self, other: "Copy") -> bool:
        """Return whether the two copies are different variants of one model, which one repo can hold."""
        is_one_model = len({(each.source.lower(), each.adapter, each.chat_template) for each in (self, other)}) == 1
        return is_one_model and bool(self.variant and other.variant) and self.variant.lower() != other.variant.lower()


def key_of(repo: str, variant: str) -> str:
    """Return a copy's key in the mirror's state."""
    return (f"{repo}:{variant}" if variant else repo).lower()


def repo_of(key: str) -> str:
    """Return the repo in a copy's key, in lower case."""
    return key.partition(":")[0]


def with_drafter(repo: str) -> tuple[str, str]:
    """Return a model's repo, and the repo that would hold its drafter."""
    return repo, f"{repo}-{DRAFTER}"


def license_refusal(licenses: Sequence[str], allowed: Sequence[str]) -> str | None:
    """Return why a source with these licences is not taken, or None. All of its licences must be allowed."""
    if not allowed or (licenses and {*map(str.lower, licenses)} <= {*map(str.lower, allowed)}):
        return None
    return f"The source's licence, {listed(licenses or ['none'])}, is not in `licenses`."


def load_copies(source: Path | Mapping[str, Any]) -> tuple[MirrorConfig, list[Copy]]:
    """Read a config, and return it with its copies. The copies of [[model]] entries come first."""
    copies: list[Copy] = []
    title, folder = (source, source.absolute().parent) if isinstance(source, Path) else ("The config", Path.cwd())
    try:
        config = read_config(source)
        with _config_errors(""):
            _check_hub_name(config.namespace, "namespace", 1, "your user name or an organisation")
            if config.max_time is not None:
                parse_duration(config.max_time)
            if config.max_storage is not None:
                parse_size(config.max_storage, "`max_storage`")
        for heading in ("model", "watch"):
            for number, entry in enumerate(getattr(config, heading), 1):
                place = f"[[{heading}]] {number}"
                with _config_errors(f"{place}: "):
                    for source_id in _source_ids(entry):
                        copies += _expand_entry(entry, source_id, place, config.namespace, folder)
        _refuse_repo_clashes(copies)
    except InputError as error:
        raise InputError(f"{title}: {error}") from error
    finally:
        _file_hash.cache_clear()
    return config, copies


def without_eval(options: Mapping[str, Any]) -> Options:
    """Return a copy's options as `prepare` takes them."""
    return cast(Options, {key: value for key, value in options.items() if key != "eval"})


@contextmanager
def _config_errors(prefix: str) -> Iterator[None]:
    """Put the entry's name before an error, and replace each flag in the error with the config's key for it.

    The checks are those of `convert`, whose messages name flags. A flag that has no key stays.
    """

    def key_for(flag: re.Match[str]) -> str:
        name = "presets" if flag[1] == "preset" else flag[1].replace("-", "_")
        return f"`{name}`" if name in (*keys_of(ModelEntry), "max_time") else flag[0]

    try:
        yield
    except InputError as error:
        raise InputError(prefix + re.sub(r"(?<![\w'-])--([a-z-]+)", key_for, str(error))) from error
    except OSError as error:
        raise InputError(f"{prefix}A file that it names cannot be read: {error}.") from error


def _expand_entry(
    entry: ModelEntry | WatchEntry, source: str, place: str, namespace: str, folder: Path
) -> Iterator[Copy]:
    """Yield an entry's copy of a source for each format and preset. Relative paths start at `folder`."""
    named_after = _adapter_id(entry) or source
    entry_options = _conversion_options(entry, folder)
    size_limit = None if entry.max_source_size is None else parse_size(entry.max_source_size, "--max-source-size")
    if "label" in entry_options and len(entry.presets) > 1:
        raise InputError("`label` names one mix, and `presets` lists several. Give that mix an entry of its own.")
    formats: Sequence[str | None] | None = [entry.format] if isinstance(entry.format, str) else entry.format
    presets: Sequence[str | None] = entry.presets
    for format, preset in product(formats or [None], presets or [None]):
        options = entry_options | {key: value for key, value in (("format", format), ("preset", preset)) if value}
        checked = check_options(without_eval(options), load_plugins(), Progress())
        template = entry.repo or checked.format.shared_name or _DEFAULT_REPO
        template = template.replace("{model}", checked.card.name or "{model}")
        label = checked.own_label or checked.label
        repo = _fill_repo_template(template, namespace, named_after, label, checked.format.name)
        variant = label if checked.format.shared_name else ""
        record, chat_template = _mirror_record(entry, options, checked), checked.chat_template or ""
        copy = Copy(
            entry, place, source, repo, options, record, checked.method, size_limit, variant, chat_template, label
        )
        if copy.is_drafter:
            copy = replace(copy, repo=f"{repo.removesuffix(f'-{DRAFTER}')}-{DRAFTER}")
        for name in (source, named_after):
            if name.lower() in copy.claimed_repos:
                raise InputError(f"`repo` names {name}, which is the source itself. Choose another name.")
        yield copy


def _conversion_options(entry: Entry, folder: Path) -> dict[str, Any]:
    """Return the options that an entry gives to all its presets, with absolute paths for local files."""
    options: dict[str, Any] = {}
    for keyword, option in options_of(Options).items():
        # A switch that is left out counts as given, because published mirror records were made that way.
        value = entry.options.get(keyword, False if option.mirror and option.value_type is SWITCH else None)
        if value not in (None, ()):
            options[keyword] = value
    if isinstance(entry.eval, str):
        options["eval"] = entry.eval
    return options | {key: _resolve_file(options[key], key, folder) for key in _FILE_OPTIONS if key in options}


def _source_ids(entry: ModelEntry | WatchEntry) -> list[str]:
    """Return the checked Hub id of an entry's source. A [[watch]] has one for each author, with `{model}` in it."""
    if isinstance(entry, ModelEntry):
        return [hub_id(entry.source, "source")]
    authors = [entry.author] if isinstance(entry.author, str) else entry.author
    for author in authors:
        _check_hub_name(author, "author", 1, "a user or an organisation such as Qwen")
    _ = entry.min_age_seconds  # Parsing raises an error for an invalid duration.
    if any("/" in pattern for pattern in (entry.match, *entry.exclude)):
        raise InputError('`match` and `exclude` are globs over names without their author, such as "Qwen3.5-*".')
    if entry.repo and "{model}" not in entry.repo:
        raise InputError("`repo` must hold {model}, or all that the watch finds would go to one repo.")
    return list({author.lower(): f"{author}/{{model}}" for author in authors}.values())


def _adapter_id(entry: Entry) -> str | None:
    adapter = entry.options.get("adapter")
    return hub_id(adapter, "adapter") if adapter else None


def hub_id(text: str, key: str) -> str:
    """Return the checked Hub id in an id or a URL."""
    name = re.sub(r"^https?://(huggingface|hf)\.co/|/$", "", text.strip())
    _check_hub_name(name, key, 2, "a Hub id such as org/model")
    return name


def _fill_repo_template(template: str, namespace: str, source: str, preset: str, format: str) -> str:
    """Return the checked repo id that a template gives, in `namespace` unless the template names an owner."""
    author, model = source.split("/")
    repo = template if "/" in template else f"{namespace}/{template}"
    for name, value in {"author": author, "model": model, "preset": preset, "format": format}.items():
        repo = repo.replace(f"{{{name}}}", value)
    expected = "a name of up to 96 letters, digits and single dashes, with {author}, {model}, {preset} or {format}"
    _check_hub_name(repo.replace("{model}", "model"), "repo", 2, expected)
    return repo


def _check_hub_name(text: str, key: str, parts: int, expected: str) -> None:
    """Raise an error unless the text is a valid name on the Hub, made of `parts` parts between slashes."""
    try:
        validate_repo_id(text)
        is_valid = text.isascii() and len(text.split("/")) == parts
    except HFValidationError:
        is_valid = False
    if not is_valid:
        raise InputError(f"`{key}` gives {text!r}, which is no name on the Hub. It must be {expected}.")


def _resolve_file(name: str, key: str, folder: Path) -> str:
    """Return the absolute path of a file that the config names, or the name itself if it is a Hub id or a URL."""
    path = folder / expand_home(name)
    if path.is_file():
        return str(path)
    if key == "chat_template":
        raise InputError(f"`{key}` {name!r} is not a file. A relative path starts at {folder}.")
    if not path.exists() and (match_dataset(name) or name.startswith("https://")):
        return name
    raise InputError(f"`{key}` {name!r} is neither a Hub id nor a file. A relative path starts at {folder}.")


def _mirror_record(entry: Entry, options: Mapping[str, Any], checked: CheckedOptions) -> MirrorRecord:
    """Return what the copy's manifest stores of its options. A later run compares records to see what is outdated."""
    # Only given options of the method are stored, so that a release with new defaults does not outdate every copy.
    method = {key: value for key, value in checked.method.record().items() if key == "method" or key in options}
    settings = {**checked.choices.options(), "format": checked.format.name, **_with_file_hash(method, "calibration")}
    if "fit" in options and "context" in options:
        settings["context"] = options["context"]
    if checked.recipe:
        settings["recipe"] = hash_json(checked.recipe.content)
    if checked.imatrix:
        settings["imatrix"] = checked.imatrix.hash
    if entry.eval or entry.max_kl:
        # `max_kl` itself is not stored, so that a new limit does not outdate what is published.
        evaluation = {key: options[key] for key in ("eval", "samples", "seq_len") if key in options}
        settings["eval"] = _with_file_hash(evaluation, "eval")

    card = checked.card.to_dict()
    if "context" in options:
        card = card | {"context": options["context"]}
    if checked.own_label:
        card = card | {"label": checked.own_label}
    if entry.collection:
        card = card | {"collection": True}
    return MirrorRecord(settings=msgspec.convert(settings, MirrorSettings), card=hash_json(card) if card else "")


def _with_file_hash(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the settings with the local path under `key`, if there is one, replaced by the file's hash."""
    if key in settings and (path := Path(settings[key])).is_absolute():
        return settings | {key: _file_hash(path)}
    return settings


@cache
def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def _refuse_repo_clashes(copies: list[Copy]) -> None:
    """Raise an error if two copies would write to one repo.

    A clash between two different watches shows only in their listings, so `select_copies` settles that later.
    """
    claimants: dict[object, list[Copy]] = defaultdict(list)
    for copy in copies:
        watch = (copy.source.lower(), copy.entry.match.lower()) if isinstance(copy.entry, WatchEntry) else None
        for repo in copy.claimed_repos:
            rivals = [other for other in claimants[watch, repo] if other is not copy]
            claimants[watch, repo].append(copy)
            if rival := next((other for other in rivals if not copy.can_share_repo_with(other)), None):
                if replace(copy, chat_template=rival.chat_template).can_share_repo_with(rival):
                    raise InputError(
                        f"{rival.place} and {copy.place} both write to {copy.repo}. Give them the same `chat_template`."
                    )
                is_one_entry = rival.place == copy.place
                key = "presets" if rival.record.settings.format == copy.record.settings.format else "format"
                who = f"Two `{key}` of {copy.place}" if is_one_entry else f"{rival.place} and {copy.place}"
                raise InputError(
                    f"{who} both write to {copy.repo}. Remove one, or tell them apart with `repo`, "
                    'such as "{author}-{model}-{preset}-{format}".'
                )
