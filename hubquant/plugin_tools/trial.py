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
from hubquant.model.binding import MlxBinding
from hubquant.model.entries import Part
from hubquant.model.inventory import Inventory
from hubquant.pipeline.commands.convert import convert
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.reference import (
    HALF_TOLERANCE,
    MLX_TOLERANCE,
    describe_config_differences,
    logit_distance,
    reference_in_transformers,
)
from hubquant.plugin_tools.shrinking import (
    MAX_WEIGHTS,
    TOKENS,
    shrink_config,
    shrunken_tensors,
    tokens_as_text,
    write_random_checkpoint,
    write_tokenizer,
)
from hubquant.plugin_tools.verdict import Failed, NotChecked, brief, folded
from hubquant.progress import Progress
from hubquant.records.results import Conversion
from hubquant.registry import load_plugins, without_after_conversion_hooks
from hubquant.text import install_command

_SHRINK_ADVICE = "If a size in the config was shrunk badly, set it with --shrink KEY=VALUE."
_LLAMA_CPP_POSITIONS = [0, 6, 12, 18, 23]  # llama.cpp is started anew for each token whose logits are compared.
_LLAMA_CPP_TOLERANCE = 0.01  # llama.cpp looks some activation functions up in float16 tables.


class _Refused(NotChecked):
    """The plugin says that a format's runtime cannot run a setting of this config."""


@dataclass
class Trial:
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
        needed = {folded(piece.tensor) for weight in self.inventory.weights for piece in weight.pieces}
        if not needed <= {folded(tensor.name) for tensor in tensors}:
            raise NotChecked("The source is not in its release's layout, as an MLX folder is not. Check the release.")
        if sum(prod(tensor.shape) for tensor in tensors) > MAX_WEIGHTS:
            largest = max(tensors, key=lambda tensor: tensor.nbytes)
            raise NotChecked(
                f"The model did not shrink enough: {largest.name} is still {list(largest.shape)}. "
                "Lower the config's keys that size it, with --shrink KEY=VALUE."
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
                    f"The shrunken model does not convert to {format}: {brief(error)} {_SHRINK_ADVICE}"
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
        weight_count = max(conversion.plan.source_bytes for conversion in self.conversions.values()) / 4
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
        format, claimed = claims[0]
        if claimed.program:
            return self._check_llama_cpp(format, claimed.program)
        runtime, module = claimed.name, claimed.package
        if not module:
            raise NotChecked("It needs a GPU. Cards say that the claim is the plugin's.")
        if not find_spec(module):
            install = install_command("mlx") if runtime == "mlx-lm" else f"pip install {module.replace('_', '-')}"
            raise NotChecked(f"{module} is not installed: {install}")
        is_mlx = isinstance(self.inventories[format].binding, MlxBinding)
        conversion = self.convert_to(format)
        if reason := conversion.plan.artifacts[0].unfit_runtimes.get(runtime):
            raise NotChecked(f"Cards say that it cannot load this model, because {reason}.")
        mlx_model = None
        try:
            mlx_model = loading.load_in_mlx(conversion.output, runtime) if is_mlx else None
            if mlx_model:
                logits = loading.run_in_mlx(mlx_model, TOKENS)
            else:
                logits = loading.run_in_subprocess(conversion.output, runtime, TOKENS)
        except Exception as error:
            with suppress(NotChecked):
                self._reference()  # If transformers refuses a shape too, its error is the better clue.
            side = "mlx" if is_mlx else "torch"
            raise Failed(
                f"It cannot run the output: {brief(error)} Give tensors its names in `{side}_name` and settings in "
                f"`{side}_config`. In `runtimes`, list what it cannot take packed, or remove it if it lacks the family."
            ) from error
        if not np.isfinite(logits).all():
            raise Failed(
                f"Its logits are not finite. Check what `mlx_config` or `torch_config` gives it. {_SHRINK_ADVICE}"
            )
        return self._compare(logits, format, mlx_model)

    def _check_llama_cpp(self, format: str, program: str) -> str:
        if not shutil.which(program):
            raise NotChecked(f"{program} is not on the PATH. It is a part of llama.cpp, which conda-forge has.")
        conversion = self.convert_to(format)
        file = conversion.output / next(iter(conversion.plan.artifacts[0].shards))
        try:
            prompts = [tokens_as_text(TOKENS[: position + 1]) for position in _LLAMA_CPP_POSITIONS]
            logits = np.stack([loading.run_in_llama_cpp(file, prompt) for prompt in prompts])
        except RuntimeError as error:
            if conversion.plan.artifacts[0].untested_runtimes:
                raise NotChecked(f"{program} may be too old for this family: {brief(error)}") from error
            with suppress(NotChecked):
                self._reference()  # If transformers refuses a shape too, its error is the better clue.
            raise Failed(
                f"It cannot run the output: {brief(error)} Check the `GgufBinding`'s names of tensors, and its keys."
            ) from error
        reference = self._reference()[1][_LLAMA_CPP_POSITIONS]
        if (distance := logit_distance(logits, reference)) < _LLAMA_CPP_TOLERANCE:
            return f"It loads the {format} output, and its logits are within {distance:.0e} of the source's."
        if logit_distance(logits[:1], reference[:1]) < _LLAMA_CPP_TOLERANCE:
            self._skip_if_plugin_warns(format, distance)
            advice = "The first token agrees, so check the RoPE keys, and the order of the rows of queries and keys."
        else:
            advice = "Check the `GgufBinding`'s keys and `arrangements`, and the shift of norms in its `transform`."
        raise Failed(f"Its logits differ from transformers' by {distance:.1%}. {advice}")

    def _skip_if_plugin_warns(self, format: str, distance: float) -> None:
        """Raise `NotChecked` if the plugin warns that the runtime differs from transformers.

        Call this only if the first token agrees. Another RoPE or attention window changes only the later tokens.
        """
        inventory = self.inventories[format]
        if notes := list(inventory.binding.notes(replace(inventory.checkpoint, config=self.config))):
            raise NotChecked(
                f"It loads, and the first token agrees. Later ones differ by {distance:.1%}, and the plugin "
                f"warns: {' '.join(notes)} To compare without that setting, change it with --shrink KEY=VALUE."
            )

    def _compare(self, logits: np.ndarray, format: str, mlx_model: Any) -> str:
        """Compare a runtime's logits with transformers'. `mlx_model` is None unless the runtime is MLX."""
        torch_model, reference = self._reference()
        tolerance = MLX_TOLERANCE if mlx_model else HALF_TOLERANCE
        if (distance := logit_distance(logits, reference)) < tolerance:
            other_parts = sorted({weight.part for weight in self.inventory.weights} - {Part.TEXT})
            not_run = f" Not run: {', '.join(other_parts)}." if other_parts else ""
            return f"It loads the {format} output, and its logits are within {distance:.0e} of the source's.{not_run}"
        if logit_distance(logits[:1], reference[:1]) < tolerance:
            self._skip_if_plugin_warns(format, distance)
            finding = "The first token agrees, and later ones do not."
        else:
            finding = "They differ from the first token on."
        with loading.quiet_transformers():
            if differences := describe_config_differences(torch_model, mlx_model):
                finding = f"{differences} Write the right value out in `mlx_config`."
        raise Failed(f"Its logits differ from transformers' by {distance:.1%}. {finding}")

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
