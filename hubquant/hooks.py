"""The hooks that a plugin may implement. The built-in families, formats and methods use these hooks too."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from hubquant.calibration.method import Method
    from hubquant.formats.format import Format
    from hubquant.model.architecture import Architecture
    from hubquant.model.binding import Binding
    from hubquant.model.entries import Checkpoint, Shape
    from hubquant.planning.choices import Preset
    from hubquant.progress import Progress
    from hubquant.records.results import Conversion, MirrorReport, PlanReport

    # Derives an architecture from a checkpoint and the shapes of its tensors.
    Derive = Callable[[Checkpoint, Mapping[str, Shape], Progress], Architecture]

PROJECT = "hubquant"  # The entry-point group, pluggy's project name, and the package of the built-in plugins.
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


class Hooks:
    """The specifications of the hooks, for pluggy."""

    @hookspec
    def hubquant_architectures(self) -> list[Architecture]:
        """Return the architectures that this plugin provides."""
        raise NotImplementedError

    @hookspec
    def hubquant_fallback(self, config: Mapping[str, Any]) -> Derive | None:
        """Return a function that derives an architecture for a model type that no plugin provides, or None."""

    @hookspec
    def hubquant_formats(self) -> list[Format]:
        """Return the formats that this plugin adds to `--format`."""
        raise NotImplementedError

    @hookspec
    def hubquant_bindings(self, architecture: Architecture) -> list[Binding]:
        """Return a binding for each format to which this plugin can convert the architecture."""
        raise NotImplementedError

    @hookspec
    def hubquant_methods(self) -> list[Method]:
        """Return the methods that this plugin adds to `--method`."""
        raise NotImplementedError

    @hookspec
    def hubquant_presets(self) -> list[Preset]:
        """Return the presets that this plugin adds to `--preset`."""
        raise NotImplementedError

    @hookspec
    def hubquant_card_sections(self, plan: PlanReport) -> Mapping[str, str] | None:
        """Return sections for the model card, as Markdown by heading."""

    @hookspec
    def hubquant_after_conversion(self, conversion: Conversion, progress: Progress) -> None:
        """Act on an output that is verified, is in its folder, and has been published if that was asked for."""

    @hookspec
    def hubquant_after_mirror(self, report: MirrorReport, progress: Progress) -> None:
        """Act on the report of a mirror's run, for instance by raising an alert. A dry run does not call this."""
