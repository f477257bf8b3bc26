"""The plugin host, which finds plugins and calls their hooks.

Third-party plugins are found by their entry points and are all imported at once, because they may override anything.
A built-in format, method or family is imported when it is first needed.
"""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.metadata import EntryPoint, entry_points
from importlib.metadata import version as installed_version
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy

from hubquant.calibration.method import Method
from hubquant.checkpoints.source import Source
from hubquant.checkpoints.tensor_names import is_wrapped, unwrapped
from hubquant.errors import ConfigError, HubquantError, InputError, UnsupportedError
from hubquant.formats.format import Format
from hubquant.formats.recipes.dialect import Dialect
from hubquant.hooks import PROJECT, Hooks
from hubquant.model.architecture import Architecture
from hubquant.model.binding import Binding
from hubquant.model.entries import DEFAULT_FORMAT
from hubquant.planning.choices import Preset
from hubquant.planning.take_inventory import checkpoint_of
from hubquant.plugin import API_VERSION
from hubquant.progress import Progress
from hubquant.records.results import Conversion, MirrorReport, PlanReport

if TYPE_CHECKING:
    from hubquant.hooks import Derive

T = TypeVar("T")

# The module of each built-in format and method. These need no entry points, so stale package metadata cannot lose them.
_FORMAT_MODULES = {
    "mlx": "formats.mlx",
    "gptq": "formats.gptq",
    "auto-round": "formats.gptq",
    "compressed-tensors": "formats.compressed_tensors",
    "gguf": "formats.gguf",
}
_METHOD_MODULES = {name: f"methods.{name}" for name in ("auto", "rtn", "imatrix", "gptq", "autoround", "best")}
# The fallback for unknown families calls `convert`, which imports this module. To avoid an import cycle, the fallback
# is loaded by name, like any other plugin.
_FALLBACK_MODULE = "plugin_tools.deriving"
_BASE_FAMILY = "llama"  # Every other built-in family imports this one.
_HOOKS = tuple(name for name in vars(Hooks) if name.startswith(PROJECT))
_skips_after_conversion = ContextVar("skips_after_conversion", default=False)


@dataclass(frozen=True)
class Plugin:
    """A loaded plugin, with the things that it provides by name."""

    name: str
    package: str
    version: str
    architectures: Mapping[str, Architecture]
    presets: Mapping[str, Preset]
    formats: Mapping[str, Format]
    methods: Mapping[str, Method]
    hooks: Mapping[str, pluggy.HookCaller] = field(compare=False)  # The hooks that the plugin implements.

    @property
    def title(self) -> str:
        return _title(self.name, self.package)

    def describes(self, model_type: str, format: str | None) -> bool:
        """Return whether the plugin has an architecture for this model type in `format`, or in any if that is None."""
        architecture = self.architectures.get(model_type)
        return architecture is not None and (not (format and architecture.formats) or format in architecture.formats)

    def failure_as_warning(self, hook: pluggy.HookCaller, warn: Callable[[str], None]) -> AbstractContextManager[None]:
        """Enclose a call of one of this plugin's hooks, so that its failure does not end the run."""
        return _failure_as_warning(f"{self.title} failed in {hook.name}", warn)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report an unexpected error as a fault of this plugin. With a built-in plugin, the error is left as it is."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, ConfigError) else error
            if self.package == PROJECT or cause is None or isinstance(cause, HubquantError | OSError):
                raise
            frames = traceback.extract_tb(cause.__traceback__)
            classes = map(type, (*self.architectures.values(), *self.methods.values()))
            plugin_files = {getattr(sys.modules.get(cls.__module__), "__file__", None) for cls in classes}
            frame = next((frame for frame in reversed(frames) if frame.filename in plugin_files), frames[-1])
            remedy = "Mend or update the plugin"
            if isinstance(cause, KeyError):
                remedy += ". If that is a key of this family's config.json, the source lacks the key: restore it"
            raise InputError(
                f"{self.title} failed with {cause!r} in `{frame.name}` ({Path(frame.filename).name}, line "
                f"{frame.lineno}). {remedy}."
            ) from cause


class _LazyMapping(Mapping[str, T]):
    """Formats or methods by name. A built-in one is imported when it is looked up, unless a plugin overrides it."""

    def __init__(
        self,
        modules: Mapping[str, str],
        third_party: Iterable[Plugin],
        provided_by: Callable[[Plugin], Mapping[str, T]],
    ) -> None:
        self._modules, self._provided_by = modules, provided_by
        self._overrides = {name: item for plugin in third_party for name, item in provided_by(plugin).items()}

    def __getitem__(self, name: str) -> T:
        if name in self._overrides:
            return self._overrides[name]
        return self._provided_by(_load_built_in(self._modules[name]))[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._modules, **self._overrides})

    def __len__(self) -> int:
        return len({*self._modules, *self._overrides})


@dataclass(frozen=True)
class Registry:
    """The installed plugins. If several provide one name, the last third-party plugin wins.

    `families` are the entry points of the built-in families. `warn` is told if one of them does not load.
    """

    families: tuple[EntryPoint, ...]
    third_party: tuple[Plugin, ...]
    warn: Callable[[str], None]

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        """All plugins, from the lowest precedence to the highest. This imports every built-in plugin."""
        modules = dict.fromkeys([*_FORMAT_MODULES.values(), *_METHOD_MODULES.values(), _FALLBACK_MODULE])
        return (*map(_load_built_in, modules), *self._load_families(self.families), *self.third_party)

    @property
    def providers(self) -> dict[str, Plugin]:
        """The plugin that wins for each model type in the default format. This imports every built-in plugin."""
        offers = ((name, plugin) for plugin in self.plugins for name in plugin.architectures)
        return {name: plugin for name, plugin in offers if plugin.describes(name, DEFAULT_FORMAT)}

    @property
    def preset_providers(self) -> dict[str, Plugin]:
        """The plugin that wins for each name that plugins add to `--preset`."""
        return {name: plugin for plugin in self.third_party for name in plugin.presets}

    @property
    def formats(self) -> Mapping[str, Format]:
        return _LazyMapping(_FORMAT_MODULES, self.third_party, lambda plugin: plugin.formats)

    @property
    def methods(self) -> Mapping[str, Method]:
        return _LazyMapping(_METHOD_MODULES, self.third_party, lambda plugin: plugin.methods)

    @property
    def dialects(self) -> list[Dialect]:
        """The recipe dialects of all formats. This imports every format."""
        return [dialect for format in self.formats.values() for dialect in format.dialects]

    def owner(self, provided: Format | Method) -> Plugin:
        """Return the plugin that a format or a method comes from."""
        module = (_FORMAT_MODULES if isinstance(provided, Format) else _METHOD_MODULES).get(provided.name)
        candidates = (_load_built_in(module), *self.third_party) if module else self.plugins
        return next(
            plugin
            for plugin in candidates
            if type(provided) in map(type, (*plugin.formats.values(), *plugin.methods.values()))
        )

    def provider(self, config: Mapping[str, Any], format: str | None = None) -> tuple[Plugin, "Architecture | Derive"]:
        """Return the plugin for a config, with the plugin's architecture or its function for deriving one."""
        if not isinstance(model_type := config.get("model_type"), str) or not model_type:
            raise UnsupportedError("config.json has no model_type. Restore it from the model's repo.")
        # No two built-in families share a model type, so their order only decides how many of them are imported.
        likeliest_first = sorted(
            self.families, key=lambda point: (point.name != _BASE_FAMILY, not model_type.startswith(point.name))
        )
        for plugin in chain(reversed(self.third_party), self._load_families(likeliest_first)):
            if plugin.describes(model_type, format):
                return plugin, plugin.architectures[model_type]
        for plugin in reversed(self.third_party):
            if hook := plugin.hooks.get("hubquant_fallback"):
                with plugin.blamed():
                    if derivers := hook(config=config):
                        return plugin, derivers[0]
        built_in = _load_built_in(_FALLBACK_MODULE)  # Its hook derives the family, or refuses it.
        return built_in, built_in.hooks["hubquant_fallback"](config=config)[0]

    def architecture(self, source: Source, format: str, progress: Progress) -> tuple[Plugin, Architecture]:
        """Return the source's plugin and architecture. A derived architecture may be valid only for this format."""
        plugin, provided = self.provider(source.config, format)
        if isinstance(provided, Architecture):
            return plugin, provided
        source = source.renamed(unwrapped) if is_wrapped(source.tensors) else source
        shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
        with plugin.blamed():
            return plugin, provided(checkpoint_of(source, format), shapes, progress)

    def bindings(self, architecture: Architecture, progress: Progress, only: str | None = None) -> dict[str, Binding]:
        """Return the architecture's bindings, by format, for the formats from which some runtime loads it.

        With `only`, return just what a conversion to that format needs: its binding, and the bindings that have a
        `source_layout`. This avoids importing the other formats.
        """
        # Of the built-in formats, only the default one has a `source_layout`.
        formats = [name for name in _FORMAT_MODULES if only is None or name in (only, DEFAULT_FORMAT)]
        modules = list(dict.fromkeys(_FORMAT_MODULES[name] for name in formats))
        # A built-in family, like the fallback, binds only the classes that it defines.
        home = f"{type(architecture).__module__}."
        if home.startswith(f"{PROJECT}.{_FALLBACK_MODULE}."):
            modules.append(_FALLBACK_MODULE)
        families = [point for point in self.families if home.startswith(f"{point.module}.")]

        bindings: dict[str, Binding] = {}
        for plugin in (*map(_load_built_in, modules), *self._load_families(families), *self.third_party):
            if hook := plugin.hooks.get("hubquant_bindings"):
                with plugin.failure_as_warning(hook, progress.warn):
                    offered = _instances(hook(architecture=architecture), Binding)
                    bindings |= {binding.format: binding for binding in offered}
        wanted = {name for name, binding in bindings.items() if only in (None, name) or binding.source_layout}
        return {
            name: bindings[name]
            for name in self.formats
            if name in wanted and self.formats[name].runtimes_for(bindings[name])
        }

    def plugin_of_binding(self, binding: Binding) -> Plugin | None:
        """Return the third-party plugin that a binding comes from, which need not be the architecture's plugin."""
        for plugin in reversed(self.third_party):
            if hook := plugin.hooks.get("hubquant_bindings"):
                with plugin.failure_as_warning(hook, lambda _: None):  # `bindings` has already warned of a failure.
                    if binding in _instances(hook(architecture=binding.architecture), Binding):
                        return plugin
        return None

    def card_writer(self, progress: Progress) -> Callable[[PlanReport], dict[str, str]]:
        """Return a function that collects the plugins' card sections for a plan.

        Measuring changes the plan, so a run may call the function more than once. Each warning is given only once.
        """
        warn_once = cache(progress.warn)

        def sections(plan: PlanReport) -> dict[str, str]:
            by_title: dict[str, str] = {}
            for plugin in self.third_party:
                if hook := plugin.hooks.get("hubquant_card_sections"):
                    with plugin.failure_as_warning(hook, warn_once):
                        pairs = (pair for result in hook(plan=plan) for pair in result.items())
                        added = {" ".join(title.split()): text.strip() for title, text in pairs}
                        for title, text in added.items():
                            by_title[title] = f"{by_title.get(title, '')}\n\n{text}".strip()
            return by_title

        return sections

    def describe(self) -> list[dict[str, Any]]:
        """Return a row for each plugin, for `hubquant plugins list`."""
        plugins, presets = self.plugins, self.preset_providers
        types = {model_type: plugin for plugin in plugins for model_type in plugin.architectures}
        return [
            {
                "name": plugin.name,
                "package": plugin.package,
                "version": plugin.version,
                "model_types": [name for name in plugin.architectures if types[name] is plugin],
                "overridden": {name: types[name].name for name in plugin.architectures if types[name] is not plugin},
                "presets": [name for name in plugin.presets if presets[name] is plugin],
                "overridden_presets": {
                    name: presets[name].name for name in plugin.presets if presets[name] is not plugin
                },
                "formats": list(plugin.formats),
                "methods": list(plugin.methods),
                "hooks": [hook.removeprefix(f"{PROJECT}_") for hook in plugin.hooks],
            }
            for plugin in plugins
        ]

    def _load_families(self, points: Iterable[EntryPoint]) -> Iterator[Plugin]:
        """Import built-in families one by one. Stale package metadata may name a family that no longer exists."""
        for point in points:
            plugin = None
            with _failure_as_warning(f"{_title(point.name, PROJECT)} did not load", self.warn):
                plugin = _load_built_in(point.name, point.value)
            if plugin:
                yield plugin


def after_conversion(result: Conversion, progress: Progress) -> None:
    """Call each plugin's `hubquant_after_conversion`. A failure is only a warning."""
    if not _skips_after_conversion.get():
        _notify("hubquant_after_conversion", progress, conversion=result)


def after_mirror(report: MirrorReport, progress: Progress) -> None:
    """Call each plugin's `hubquant_after_mirror`. A failure is only a warning."""
    _notify("hubquant_after_mirror", progress, report=report)


def _notify(name: str, progress: Progress, **arguments: object) -> None:
    """Call the hook of this name in each third-party plugin."""
    for plugin in load_plugins().third_party:
        if hook := plugin.hooks.get(name):
            with plugin.failure_as_warning(hook, progress.warn):
                hook(progress=progress, **arguments)


@contextmanager
def without_after_conversion_hooks() -> Iterator[None]:
    """Turn `hubquant_after_conversion` off, so that no plugin announces the trial conversions of a check."""
    token = _skips_after_conversion.set(True)
    try:
        yield
    finally:
        _skips_after_conversion.reset(token)


def load_plugins(progress: Progress | None = None) -> Registry:
    """Return the registry of the installed plugins, and warn `progress` of each plugin that did not load."""
    families, third_party, failures = _discover(tuple(sys.path))
    warn = (progress or Progress()).warn
    for failure in failures:
        warn(failure)
    return Registry(families, third_party, warn)


@lru_cache(maxsize=1)
def _discover(path: tuple[str, ...]) -> tuple[tuple[EntryPoint, ...], tuple[Plugin, ...], tuple[str, ...]]:
    """Return the built-in families' entry points, the loaded third-party plugins, and messages about failures.

    Finding entry points reads a file of every installed package, so the result is cached for each search `path`.
    """
    families: list[EntryPoint] = []
    third_party: list[Plugin] = []
    failures: list[str] = []
    points = {(point.dist.name, point.dist.version, point) for point in entry_points(group=PROJECT) if point.dist}
    for package, version, point in sorted(points, key=lambda item: (item[0], item[2].name)):
        if package == PROJECT:
            families.append(point)
            continue
        with _failure_as_warning(f"{_title(point.name, package)} did not load", failures.append):
            third_party.append(_load(point, package, version, failures.append))
    return tuple(families), tuple(third_party), tuple(failures)


@cache
def _load_built_in(name: str, module: str | None = None) -> Plugin:
    """Import a plugin that ships with hubquant. Its module is `hubquant.<name>`, unless `module` is given."""
    point = EntryPoint(name.removeprefix("plugin_tools."), module or f"{PROJECT}.{name}", PROJECT)
    return _load(point, PROJECT, _hubquant_version(), warnings.warn)


@cache
def _hubquant_version() -> str:
    return installed_version(PROJECT)


def _load(point: EntryPoint, package: str, version: str, warn: Callable[[str], None]) -> Plugin:
    """Import a plugin, and collect what its hooks provide."""
    module, title = point.load(), _title(point.name, package)
    if (declared := getattr(module, "HUBQUANT_API", 1)) != API_VERSION:
        raise InputError(f"it was written for plugin API {declared!r}, and this hubquant has API {API_VERSION}")
    manager = pluggy.PluginManager(PROJECT)  # Each plugin has a manager, so that a failure can be traced to its plugin.
    manager.add_hookspecs(Hooks)
    manager.register(module, name=point.name)
    callers = {caller.name: caller for caller in manager.get_hookcallers(module) or ()}
    for name in sorted(callers.keys() - {*_HOOKS}):
        warn(f"{title} has {name}, which is not a hook and is never called. The hooks are {', '.join(_HOOKS)}.")

    def provided(
        hook: str, kind: type, names: Callable[[Any], Iterable[str]] = lambda item: [item.name]
    ) -> dict[str, Any]:
        with _failure_as_warning(f"{title} failed in {hook}", warn):
            return {name: item for item in _instances(getattr(manager.hook, hook)(), kind) for name in names(item)}
        return {}

    return Plugin(
        point.name,
        package,
        version,
        provided("hubquant_architectures", Architecture, _model_types),
        provided("hubquant_presets", Preset),
        provided("hubquant_formats", Format),
        provided("hubquant_methods", Method),
        {name: callers[name] for name in _HOOKS if name in callers},
    )


def _instances(results: Iterable[Iterable[Any]], kind: type) -> list[Any]:
    """Flatten the lists that a hook returned, and check the type of each item."""
    items = [item for listed in results for item in listed]
    if wrong := [item for item in items if not isinstance(item, kind)]:
        raise TypeError(f"{wrong[0]!r} is not an instance of {kind.__name__}")
    return items


def _model_types(architecture: Architecture) -> tuple[str, ...]:
    types = architecture.model_types
    return (types,) if isinstance(types, str) else types  # The comma of a one-item tuple is easily forgotten.


def _title(name: str, package: str) -> str:
    return f"The plugin {name!r} of {package}"


@contextmanager
def _failure_as_warning(what: str, warn: Callable[[str], None]) -> Iterator[None]:
    """Turn a plugin's failure into a warning, and keep its prints out of stdout, where `--json` writes."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        warn(f"{what} ({error if isinstance(error, InputError) else repr(error)}). Update or uninstall it.")
