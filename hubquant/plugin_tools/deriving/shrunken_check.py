"""Tests a derived `Description` on a shrunken copy of the source, which has random weights.

The description passes if the copy converts, and the converted copy computes the same logits within a tolerance.

For MLX, the check is repeated with an image, and past each of the config's length limits. A mismatch there becomes a
`Difference`, which the user may accept.
"""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from mlx.utils import tree_flatten

from hubquant.model.configs import without_code
from hubquant.model.entries import Shape
from hubquant.model.tensors import Tensor
from hubquant.pipeline.commands.convert import convert
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.comparing import (
    MLX_TOLERANCE,
    BadShrunkenSource,
    describe_config_differences,
    logit_distance,
    reference_in_transformers,
    tolerance_of,
)
from hubquant.plugin_tools.deriving import lookup
from hubquant.plugin_tools.deriving.describing import MODEL_CLASSES, describe
from hubquant.plugin_tools.deriving.description import Description, Underivable
from hubquant.plugin_tools.deriving.from_mlx import is_in_mlx
from hubquant.plugin_tools.deriving.from_transformers import is_language_model
from hubquant.plugin_tools.deriving.images import exact_gelu, image_distance
from hubquant.plugin_tools.deriving.length_limits import (
    LOW_LIMIT,
    Limit,
    limits_of,
    with_text_settings,
    with_wide_windows,
)
from hubquant.plugin_tools.deriving.lookup import DerivationRequest
from hubquant.plugin_tools.deriving.shortages import raise_if_shortage
from hubquant.plugin_tools.loading import MLX_LM, MLX_VLM, TRANSFORMERS
from hubquant.plugin_tools.outcomes import Failed, NotChecked, summarize, with_wildcards
from hubquant.plugin_tools.random_checkpoint import MAX_WEIGHTS, write_random_checkpoint, write_tokenizer
from hubquant.plugin_tools.shrinking import LONG_TOKENS, TOKENS, shrink_sections, shrink_with_towers
from hubquant.registry import without_after_conversion_hooks
from hubquant.text import listed


@dataclass
class _Findings:
    """What the checks have found so far, for the fields of `Description` that have these names."""

    evidence: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    other_runtimes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _ConvertedCopy:
    """A shrunken copy and its conversion. `reference` is the copy's logits for `tokens`, in `reference_library`."""

    source: Path
    output: Path
    tokens: Sequence[int]
    reference: np.ndarray
    reference_library: str
    torch_model: Any  # The copy in transformers, or None if transformers lacks the family.

    def compare(self, runtime: str, steps: int = 0) -> Any:
        """Check the output's logits in a runtime. Return the MLX model, or None for another runtime."""
        try:
            mlx_model, logits = loading.run_in_runtime(self.output, runtime, self.tokens, steps)
            distance = logit_distance(logits, self.reference)
        except Exception as error:
            raise NotChecked(f"{runtime} cannot run the output: {summarize(error)}") from error
        if not distance < tolerance_of(runtime):
            remark = describe_config_differences(self.torch_model, mlx_model) if self.torch_model else ""
            raise Failed(
                f"its logits differ from those of {self.reference_library} by {distance:.1%}. {remark}".strip()
            )
        return mlx_model

    def passes(self, runtime: str, steps: int = 0) -> bool:
        """Return whether the output has the right logits in a runtime."""
        try:
            self.compare(runtime, steps)
        except (Failed, NotChecked) as error:
            raise_if_shortage(error)
            return False
        return True


def check_description(description: Description, source_config: Mapping[str, Any]) -> Description:
    """Check the description on the first shrunken copy that can be run. Return it with what the check found."""
    errors = []
    for config in _shrunken_configs(source_config, description):
        try:
            return _check(description, config)
        except NotChecked as error:  # Shrinking may have broken a relation between two sizes, so try the next config.
            errors.append(error)
        except Failed as error:
            raise Underivable(f"a shrunken copy fails its check in {description.runtime}: {error}") from error
    raise Underivable(f"no shrunken copy of it could be checked: {errors[0]}") from errors[0]


def _shrunken_configs(config: Mapping[str, Any], description: Description) -> Iterator[dict[str, Any]]:
    """Yield shrunken configs to try, the smallest first.

    Each result has the keys of `config`, and those of the description's deerrors that had to shrink.
    """
    completed = without_code(description.config)
    for keep_hidden_size in (False, True):
        if description.tower:
            small = shrink_with_towers(completed, keep_hidden_size)
        else:
            small = shrink_sections(completed, {}, keep_hidden_size)
        small = {key: value for key, value in small.items() if key in config or value != completed.get(key)}
        yield small
        if "hidden_size" in small and config.get("intermediate_size") == 4 * completed["hidden_size"]:
            yield small | {"intermediate_size": 4 * small["hidden_size"]}  # mlx-lm may take this ratio for granted.


def _check(description: Description, config: dict[str, Any]) -> Description:
    """Run every check on shrunken copies with this config. Raise `Failed` or `NotChecked` if a short text fails."""
    runtime, is_in_transformers = description.runtime, is_language_model(description.config)
    # Length limits are checked only in MLX. In the other formats, transformers runs both the source and the output.
    checks_limits = runtime != TRANSFORMERS and is_in_transformers
    wide = with_wide_windows(config) if checks_limits else config
    findings = _Findings()
    findings.evidence += [
        f"No plugin describes {config['model_type']}, so it was derived from {runtime} {version(runtime)}.",
        f"A shrunken random copy was converted and run there on {len(TOKENS)} tokens, and its logits were within "
        f"{tolerance_of(runtime):.1%} of its source's in {TRANSFORMERS if is_in_transformers else runtime}.",
    ]
    with _converted_copy(description, wide, TOKENS) as copy:
        model = copy.compare(runtime)
        if description.tower:
            if runtime == MLX_VLM and is_in_mlx(config) and copy.passes(MLX_LM):
                findings.other_runtimes.append(MLX_LM)
            _check_tower(copy, model, description, findings)
    if checks_limits:
        _check_limits(description, wide, limits_of(config), findings)
    others = findings.other_runtimes
    evidence = findings.evidence + [f"The checks with text passed in {other} {version(other)} too." for other in others]
    return replace(
        description, evidence=" ".join(evidence), differences=tuple(findings.differences), other_runtimes=tuple(others)
    )


def _check_tower(copy: _ConvertedCopy, model: Any, description: Description, findings: _Findings) -> None:
    """Check the tower as far as the libraries allow. `model` is the converted copy in MLX, if that is its format."""
    if description.runtime == TRANSFORMERS:
        findings.evidence.append("No image was run.")
    elif not copy.torch_model:
        findings.evidence.append(_check_tower_tensors(copy, model, description))
    else:
        try:
            findings.evidence.append(_check_image(copy, model))
        except (Failed, NotChecked) as error:
            claim = f"{description.runtime} sees an image as transformers does"
            findings.differences.append(_difference(error, claim, str(error)))
    if any("audio" in entry.name for entry in description.tower):
        findings.evidence.append("No audio was run.")


def _check_limits(description: Description, wide: dict[str, Any], limits: Iterable[Limit], findings: _Findings) -> None:
    """Check a long text with each of the limits lowered in turn. In the config `wide`, no window takes effect."""
    runtime, passed = description.runtime, []
    for limit in limits:
        candidates, findings.other_runtimes = findings.other_runtimes, []  # They must pass for every limit.
        try:
            with _converted_copy(description, with_text_settings(wide, limit.changes), LONG_TOKENS) as copy:
                findings.other_runtimes = [other for other in candidates if copy.passes(other, limit.steps)]
                copy.compare(runtime, limit.steps)
            passed.append(limit.name)
        except (Failed, NotChecked) as error:
            setting = f"the config's {limit.name}"
            mismatch = f"{runtime} does not follow {setting} as transformers does, so the two differ in a long text."
            findings.differences.append(_difference(error, f"{runtime} follows {setting}", mismatch))
    if passed:
        findings.evidence.append(
            f"The check passed on {len(LONG_TOKENS)} tokens, with {listed(passed)} lowered to {LOW_LIMIT}."
        )


def _difference(error: Failed | NotChecked, claim: str, mismatch: str) -> str:
    """Return `mismatch` if a check has failed, or else a sentence that says why the `claim` could not be checked."""
    raise_if_shortage(error)
    return mismatch if isinstance(error, Failed) else f"It could not be checked that {claim}: {str(error).rstrip('.')}."


@contextmanager
def _converted_copy(
    description: Description, config: dict[str, Any], tokens: Sequence[int]
) -> Iterator[_ConvertedCopy]:
    """Write a shrunken copy with this config into a temporary folder, run it on the tokens, and convert it."""
    request, small = _describe_shrunken(description, config)
    if sum(map(prod, request.shapes.values())) > MAX_WEIGHTS:
        raise NotChecked("it does not shrink enough")
    with tempfile.TemporaryDirectory(prefix="hubquant-check-") as folder:
        source, output, runtime = Path(folder, "shrunken"), Path(folder, "output"), description.runtime
        write_random_checkpoint(source, config, [Tensor(name, "F32", shape) for name, shape in request.shapes.items()])
        write_tokenizer(source)
        torch_model, reference = _reference(source, small, tokens)
        # The conversion will read the config from its JSON file, so the key must be made from that form.
        lookup.being_checked[replace(request, config=json.loads(json.dumps(config))).key] = small
        try:
            with without_after_conversion_hooks():
                plan = convert(source, output=output, format=description.format, method="rtn").plan
            if reason := plan.artifacts[0].unfit_runtimes.get(runtime):
                raise ValueError(reason)
        except Exception as error:
            raise NotChecked(f"it does not convert for {runtime}: {summarize(error)}") from error
        finally:
            lookup.being_checked.clear()
        yield _ConvertedCopy(source, output, tokens, reference, TRANSFORMERS if torch_model else runtime, torch_model)


def _reference(source: Path, description: Description, tokens: Sequence[int]) -> tuple[Any, np.ndarray]:
    """Return a shrunken copy as a transformers model, and its logits. Without such a model, MLX gives the logits."""
    if is_language_model(description.config):
        try:
            return reference_in_transformers(source, tokens)
        except BadShrunkenSource as error:
            raise NotChecked(error.finding) from error
    try:
        return None, loading.run_in_runtime(source, description.runtime, tokens)[1]
    except Exception as error:
        raise NotChecked(f"{description.runtime} fails on it: {summarize(error)}") from error


def _check_image(copy: _ConvertedCopy, model: Any) -> str:
    """Check the logits of mlx-vlm's `model` for a prompt with an image. Return the evidence."""
    if (distance := image_distance(copy.torch_model, model)) < MLX_TOLERANCE:
        return "With an image, they were as close."
    with exact_gelu(copy.torch_model, model):
        if image_distance(copy.torch_model, model) < MLX_TOLERANCE:
            return f"With an image, they differed by {distance:.1%}, only because mlx-vlm approximates GELU."
    raise Failed(f"With an image, the logits of mlx-vlm differ from those of transformers by {distance:.1%}.")


def _check_tower_tensors(copy: _ConvertedCopy, model: Any, description: Description) -> str:
    """Check that `model` has the tower that mlx-vlm loads from the unconverted copy, and return the evidence."""
    stock = loading.load_in_mlx(copy.source, MLX_VLM)
    converted, expected = (dict(tree_flatten(each.parameters())) for each in (model, stock))
    for name in (description.names.get(entry.name, entry.name) for entry in description.tower):
        if not np.array_equal(converted[name], expected[name]):
            raise Failed(f"{with_wildcards(name)} differs from the unconverted copy's")
    return "The tower's tensors were equal. No image was run, because transformers lacks the family."


def _describe_shrunken(description: Description, config: dict[str, Any]) -> tuple[DerivationRequest, Description]:
    """Describe the shrunken copy with this config. Raise `NotChecked` if more than sizes differ from `description`."""
    try:
        model, entries = MODEL_CLASSES[description.runtime](config), [*description.entries, *description.tower]
        shapes = _stored_shapes(description, {entry.name: model.shape_of(entry, description) for entry in entries})
        small = describe(description.format, config, shapes, description.runtime)
    except (Underivable, KeyError) as error:
        raise NotChecked(str(error)) from error
    if _without_sizes(small) != _without_sizes(description):
        raise NotChecked("its tensors are mapped differently")
    return DerivationRequest(description.format, config, shapes), small


def _stored_shapes(description: Description, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shapes of the source's tensors, given the entries' `shapes`. Fused entries are concatenated."""
    stored: dict[str, Shape] = {
        entry.name: entry.stored[0].shape if entry.stored else shapes[entry.name] for entry in description.floats
    }
    for entry in description.linears:
        layout, (count, rows, columns) = entry.stored[0], (1, *shapes[entry.name])[-3:]
        part, axis = [count, rows, columns], 1
        if layout.transposed:
            part, axis = [count, columns, rows], 1 if layout.shape[-1] == entry.shape[-2] else 2
        if "{expert}" in layout.name:
            part = [1, *part[1:]]
        shape = part if len(layout.shape) == 3 else [part[0] * part[1], part[2]]
        for name in dict.fromkeys(layout.name.replace("{expert}", str(expert)) for expert in range(count)):
            total = list(shape)
            total[axis - 3] += stored[name][axis - 3] if name in stored else 0
            stored[name] = tuple(total)
    return stored


def _without_sizes(description: Description) -> object:
    """Return what a description says apart from sizes, for comparing two descriptions."""
    linears = {
        (entry.name, layout.name, layout.transposed, layout.step, layout.first_row > 0)
        for entry in description.linears
        for layout in entry.stored[:1]
    }
    return linears, {(entry.name, entry.mlx_shift, entry.mlx_axes) for entry in description.floats}, description.names
