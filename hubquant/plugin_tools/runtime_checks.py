"""Converts a shrunken copy of a source, and compares each runtime's logits with the copy's logits in transformers.

The reference logits depend on the plugin's table only through the copy's tensor names and shapes, and transformers
checks both. So a mistake in the table cannot affect the reference and the output in the same way.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from hubquant.errors import CannotRunError
from hubquant.formats.runtimes import Runtime
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.pipeline.commands.convert import convert
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.comparing import (
    describe_config_differences,
    logit_distance,
    reference_in_transformers,
    tolerance_of,
)
from hubquant.plugin_tools.outcomes import Failed, NotChecked, summarize, with_wildcards
from hubquant.plugin_tools.random_checkpoint import (
    MAX_WEIGHTS,
    shrunken_tensors,
    tokens_as_text,
    write_random_checkpoint,
    write_tokenizer,
)
from hubquant.plugin_tools.shrinking import TOKENS, shrink_config
from hubquant.progress import Progress
from hubquant.records.results import Conversion
from hubquant.registry import load_plugins, without_after_conversion_hooks
from hubquant.text import install_command

_SHRINK_ADVICE = "If a size in the config was shrunk badly, set it with --shrink KEY=VALUE."
_LLAMA_CPP_POSITIONS = [0, 6, 12, 18, 23]  # llama.cpp is started anew for each token whose logits are compared.


class _Refused(NotChecked):
    """The plugin says that a format's runtime cannot run a setting of this config."""


@dataclass
class RuntimeChecks:
    """The checks that need a shrunken copy. The copy and its conversions are written to `folder` on first use."""

    inventories: Mapping[str, Inventory]  # The real source's inventory in each format.
    shrink: Mapping[str, Any]
    folder: Path
    conversions: dict[str, Conversion] = field(default_factory=dict)

    @property
    def inventory(self) -> Inventory:
        """The real source's inventory in the first format."""
        return next(iter(self.inventories.values()))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config of the shrunken copy."""
        return shrink_config(self.inventory, self.shrink)

    @cached_property
    def source(self) -> Path:
        """The folder of the shrunken copy."""
        tensors, folder = shrunken_tensors(self.inventory, self.config), self.folder / "shrunken"
        needed = {with_wildcards(piece.tensor) for weight in self.inventory.weights for piece in weight.pieces}
        if not needed <= {with_wildcards(tensor.name) for tensor in tensors}:
            raise NotChecked(
                "The source does not have its release's tensor names, perhaps because it is an MLX folder. "
                "Check the release in its place."
            )
        if sum(prod(tensor.shape) for tensor in tensors) > MAX_WEIGHTS:
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            raise NotChecked(
                f"The model did not shrink enough: {largest.name} is still {list(largest.shape)}. "
                "Lower the config keys that give this shape, with --shrink KEY=VALUE."
            )
        write_random_checkpoint(folder, self.config, tensors)
        write_tokenizer(folder)
        return folder

    def convert_to(self, format: str) -> Conversion:
        """Convert the shrunken copy to a format, or return the earlier conversion to that format."""
        if format not in self.conversions:
            source, output = self.source, self.folder / format
            # GGUF's block types search for their scales, and would not store the copy's weights exactly. So use floats.
            floats = ["*=float"] if load_plugins().formats[format].types else []
            try:
                with without_after_conversion_hooks():
                    self.conversions[format] = convert(
                        source,
                        output=output,
                        format=format,
                        method="rtn",
                        backend="cpu",
                        set=floats,
                        accept_differences=True,
                        progress=Progress(),  # Warnings about the shrunken copy are of no use.
                    )
            except CannotRunError as error:
                raise _Refused(f"The shrunken model is refused in {format}: {error} {_SHRINK_ADVICE}") from error
            except Exception as error:
                raise Failed(
                    f"The shrunken model does not convert to {format}: {summarize(error)} {_SHRINK_ADVICE}"
                ) from error
        return self.conversions[format]

    def check_conversion(self) -> str:
        """Check that the shrunken copy converts to every format that does not refuse its config."""
        refusals = []
        for format in self.inventories:
            try:
                self.convert_to(format)
            except _Refused as error:
                refusals.append(str(error))
        if not self.conversions:
            raise NotChecked(" ".join(refusals))
        source_bytes = max(conversion.plan.source_bytes for conversion in self.conversions.values())
        weight_count = source_bytes / np.float32().nbytes
        summary = (
            f"A random copy of {weight_count / 1e6:.1f} million weights converts to {', '.join(self.conversions)}."
        )
        return " ".join([summary, *refusals])

    def check_runtime(self, check: str) -> str:
        """Check that the runtime with this `check` name loads the output and computes transformers' logits."""
        formats = load_plugins().formats
        claims = [
            (format, runtime)
            for format, inventory in self.inventories.items()
            for runtime in formats[format].runtimes_for(inventory.binding)
            if runtime.check == check
        ]
        if not claims:
            raise NotChecked(f"The architecture's plugin does not claim {check}.")
        format, runtime = claims[0]
        return self._check_llama_cpp(format, runtime) if runtime.program else self._check_library(format, runtime)

    def _check_library(self, format: str, runtime: Runtime) -> str:
        """Check a runtime that is a Python library: mlx-lm, mlx-vlm, GPTQModel or transformers."""
        if not runtime.package:
            raise NotChecked("It needs a GPU. The card says that it should load the output, and that it was not run.")
        if not find_spec(runtime.package):
            is_extra = runtime.name == loading.MLX_LM
            install = install_command("mlx") if is_extra else f"pip install {runtime.package.replace('_', '-')}"
            raise NotChecked(f"{runtime.package} is not installed: {install}")
        conversion = self.convert_to(format)
        if reason := conversion.plan.artifacts[0].unfit_runtimes.get(runtime.name):
            raise NotChecked(f"The plan says that it cannot load this model, because {reason}.")
        side = "mlx" if runtime.name in loading.MLX_RUNTIMES else "torch"
        try:
            mlx_model, logits = loading.run_in_runtime(conversion.output, runtime.name, TOKENS)
        except Exception as error:
            raise self._cannot_run(
                error,
                f"Check that `{side}_name` gives this runtime's tensor names, and `{side}_config` its settings. In "
                "`runtimes`, list the modules that it needs in float, or remove it if it lacks the family.",
            ) from error
        if not np.isfinite(logits).all():
            raise Failed(
                f"Its logits are not finite. Check the settings that `{side}_config` returns. {_SHRINK_ADVICE}"
            )
        torch_model, reference = self._reference()
        with loading.quiet_transformers():
            differences = describe_config_differences(torch_model, mlx_model)
        config_advice = differences and f"{differences} Write the right value out in `mlx_config`."
        passed = self._compare(
            format,
            runtime,
            logits,
            reference,
            if_later_differ=config_advice or "The first token agrees, and later ones do not.",
            if_first_differs=config_advice or "They differ from the first token on.",
        )
        other_parts = sorted({weight.part for weight in self.inventory.weights} - {Part.TEXT})
        return f"{passed} Not run: {', '.join(other_parts)}." if other_parts else passed

    def _check_llama_cpp(self, format: str, runtime: Runtime) -> str:
        if not shutil.which(runtime.program):
            raise NotChecked(f"{runtime.program} is not on the PATH. It is a part of llama.cpp, which conda-forge has.")
        conversion = self.convert_to(format)
        file = conversion.output / next(iter(conversion.plan.artifacts[0].shards))
        try:
            prompts = [tokens_as_text(TOKENS[: position + 1]) for position in _LLAMA_CPP_POSITIONS]
            logits = np.stack([loading.run_in_llama_cpp(file, prompt) for prompt in prompts])
        except RuntimeError as error:
            if conversion.plan.artifacts[0].untested_runtimes:
                raise NotChecked(f"{runtime.program} may be too old for this family: {summarize(error)}") from error
            raise self._cannot_run(error, "Check the `GgufBinding`'s tensor names and keys.") from error
        return self._compare(
            format,
            runtime,
            logits,
            self._reference()[1][_LLAMA_CPP_POSITIONS],
            if_later_differ="The first token agrees, so check the RoPE keys, and the row order of queries and keys.",
            if_first_differs="Check the `GgufBinding`'s keys and `arrangements`, and the norms' shift in `transform`.",
        )

    def _cannot_run(self, error: Exception, advice: str) -> Failed:
        """Return the failure of a runtime that cannot run the output.

        If transformers rejects the copy too, raise its failure instead, because that names the wrong shape.
        """
        with suppress(NotChecked):
            self._reference()
        return Failed(f"It cannot run the output: {summarize(error)} {advice}")

    def _compare(
        self,
        format: str,
        runtime: Runtime,
        logits: np.ndarray,
        reference: np.ndarray,
        *,
        if_later_differ: str,
        if_first_differs: str,
    ) -> str:
        """Return the message of a passed check if the logits are close to the reference. Otherwise fail with advice."""
        tolerance = tolerance_of(runtime.name)
        if (distance := logit_distance(logits, reference)) < tolerance:
            return f"It loads the {format} output, and its logits are within {distance:.0e} of the source's."
        first_agrees, inventory = logit_distance(logits[:1], reference[:1]) < tolerance, self.inventories[format]
        # The plugin may already warn of another RoPE or attention window. Those change only the later tokens.
        if first_agrees and (notes := list(inventory.binding.notes(replace(inventory.checkpoint, config=self.config)))):
            raise NotChecked(
                f"It loads, and the first token agrees. Later ones differ by {distance:.1%}, and the plugin "
                f"warns: {' '.join(notes)} To compare without that setting, change it with --shrink KEY=VALUE."
            )
        advice = if_later_differ if first_agrees else if_first_differs
        raise Failed(f"Its logits differ from transformers' by {distance:.1%}. {advice}")

    def _reference(self) -> tuple[Any, np.ndarray]:
        """Return the shrunken copy as a transformers model, and that model's logits."""
        if not (find_spec("torch") and find_spec("transformers")):
            raise NotChecked(f"It loads and runs. To compare it with transformers: {install_command('calibrate')}")
        with loading.quiet_transformers():
            return self._source_in_transformers

    @cached_property
    def _source_in_transformers(self) -> tuple[Any, np.ndarray]:
        if not loading.transformers_class(self.config):
            raise NotChecked("It loads and runs, but transformers lacks this family, so there is nothing to compare.")
        try:
            return reference_in_transformers(self.source)
        except NotChecked as error:
            raise NotChecked(f"It loads and runs, but {error} {_SHRINK_ADVICE}") from error
