"""The plugin host: finds plugins by their entry points, and picks the architecture for a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from hubquant.errors import InputError
from hubquant.values.architecture import Architecture

PROJECT = "hubquant"  # The entry-point group, pluggy's project name, and the package of the built-in plugins.
hookspec = pluggy.HookspecMarker(PROJECT)


class Hooks:
    @hookspec
    def hubquant_architectures(self) -> list[Architecture]:
        """The architectures that this plugin provides."""
        raise NotImplementedError


@dataclass(frozen=True)
class Plugin:
    name: str
    package: str
    version: str
    architectures: Mapping[str, Architecture]


@dataclass(frozen=True)
class Registry:
    """For one model type, the last of `plugins` wins. `failures` describes those that did not load."""

    plugins: tuple[Plugin, ...]
    failures: tuple[str, ...]

    @property
    def providers(self) -> dict[str, Plugin]:
        return {model_type: plugin for plugin in self.plugins for model_type in plugin.architectures}

    def describe(self) -> list[dict[str, Any]]:
        winners = self.providers
        return [
            {
                "name": plugin.name,
                "package": plugin.package,
                "version": plugin.version,
                "model_types": [kind for kind in plugin.architectures if winners[kind] is plugin],
                "overridden": {k: winners[k].name for k in plugin.architectures if winners[k] is not plugin},
            }
            for plugin in self.plugins
        ]

    def provider(self, config: Mapping[str, Any]) -> Plugin:
        model_type = config.get("model_type")
        if isinstance(model_type, str) and model_type in self.providers:
            return self.providers[model_type]
        fault = f"has the unknown model_type {model_type!r}" if model_type else "has no model_type"
        known = ", ".join(sorted(self.providers))
        raise InputError(f"config.json {fault}. Install a plugin for that architecture. The known ones are: {known}.")


def load_plugins() -> Registry:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(Hooks)
    plugins, failures = [], []
    points = {(point.dist.name, point.dist.version, point) for point in entry_points(group=PROJECT) if point.dist}
    for package, version, point in sorted(points, key=lambda p: (p[0] != PROJECT, p[0], p[2].name)):
        try:
            others = manager.get_plugins()
            manager.register(point.load(), name=f"{package}:{point.name}")
            lists = manager.subset_hook_caller("hubquant_architectures", others)()
            provided = {kind: each for found in lists for each in found for kind in each.model_types}
            plugins.append(Plugin(point.name, package, version, provided))
        except Exception as error:  # A stranger's broken plugin must not stop the others.
            failures.append(f"The plugin {point.name!r} of {package} did not load ({error!r}). Update or uninstall it.")
    return Registry(tuple(plugins), tuple(failures))
