"""Derives a description of a source, and tests the description on a shrunken copy with random weights.

The description passes if the copy converts, and the converted copy computes the same logits within a tolerance.

For MLX, the check is repeated with an image, and past each of the config's limits. A mismatch there becomes a
`Difference`, which the user may accept.

Run as a module, this file reads request.json in the working directory and writes answer.json.
"""

import errno
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import transformers
from mlx.utils import tree_flatten

from hubquant.calibration.devices import is_out_of_memory
from hubquant.errors import NoRoomError, UnsupportedError
from hubquant.model.configs import with_is_causal, without_code
from hubquant.model.entries import Shape, is_in_tower
from hubquant.model.tensors import Tensor
from hubquant.pipeline.commands.convert import convert
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.deriving import lookup
from hubquant.plugin_tools.deriving.description import Description, Underivable, has_tower
from hubquant.plugin_tools.deriving.from_mlx import MlxModel, is_in_mlx
from hubquant.plugin_tools.deriving.from_mlx_vlm import MlxVlmModel, is_in_mlx_vlm
from hubquant.plugin_tools.deriving.from_transformers import TorchModel, is_language_model, reads_bidirectional
from hubquant.plugin_tools.deriving.generating import run_as_generation
from hubquant.plugin_tools.deriving.images import exact_gelu, image_distance
from hubquant.plugin_tools.deriving.limits import LONG_TOKENS, LOW_LIMIT, limits_of, widened, with_changes
from hubquant.plugin_tools.deriving.lookup import Answer, DerivationRequest, not_a_language_model
from hubquant.plugin_tools.reference import (
    HALF_TOLERANCE,
    MLX_TOLERANCE,
    BadShrunkenSource,
    describe_config_differences,
    logit_distance,
    reference_in_transformers,
)
from hubquant.plugin_tools.shrinking import (
    MAX_WEIGHTS,
    TOKENS,
    shrink_sections,
    shrink_with_towers,
    write_random_checkpoint,
    write_tokenizer,
)
from hubquant.plugin_tools.verdict import Failed, NotChecked, brief, folded
from hubquant.registry import load_plugins, without_after_conversion_hooks
from hubquant.text import listed

Model = MlxModel | TorchModel
_MLX_LM, _MLX_VLM, _TRANSFORMERS = "mlx-lm", "mlx-vlm", "transformers"
_MODEL_CLASSES: dict[str, type[Model]] = {_MLX_LM: MlxModel, _MLX_VLM: MlxVlmModel, _TRANSFORMERS: TorchModel}
_STORAGE_KEYS = ("quantization", "quantization_config")
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE)
_PLUGIN_ADVICE = "a plugin (see `hubquant plugins new --help`)"


def answer(request: DerivationRequest) -> Answer:
    """Return a checked description, or the message that refuses the source. Raise if disk or memory ran out."""
    try:
        with loading.quiet_transformers():
            return Answer(_derive_and_check(request))
    except (UnsupportedError, Underivable) as error:
        _raise_if_shortage(error)
        if isinstance(error, UnsupportedError):
            return Answer(refusal=str(error))
        reason = str(error).replace(".)", ")").rstrip(".").replace(". ", "; ")  # It may quote whole sentences.
    return Answer(
        refusal=f"No plugin describes {request.config['model_type']}, and it cannot be derived for the "
        f"{request.format} format, because {reason}. {_remedy(request)}"
    )


def _remedy(request: DerivationRequest) -> str:
    """Return the sentence that says what would work for a source that cannot be derived."""
    if _loader_of(request.format) == _MLX_LM and has_tower(request.shapes):
        text_only = {name: shape for name, shape in request.shapes.items() if not is_in_tower(name)}
        if _is_derivable(replace(request, shapes=text_only)):
            return f"Give --drop vision to convert the text model alone, or keep the tower with {_PLUGIN_ADVICE}."
    for format in (name for name in load_plugins().formats if _loader_of(name) == _TRANSFORMERS):
        if format != request.format and _is_derivable(replace(request, format=format)):
            return f"Use --format {format}, or write {_PLUGIN_ADVICE}."
    return f"It needs {_PLUGIN_ADVICE}."


def _is_derivable(request: DerivationRequest) -> bool:
    """Return whether the source can be derived, and passes every check."""
    try:
        with loading.quiet_transformers():
            return not _derive_and_check(request).differences
    except (UnsupportedError, Underivable) as error:
        _raise_if_shortage(error)
        return False


def _loader_of(format: str) -> str:
    return load_plugins().formats[format].runtimes[0].name


def _raise_if_shortage(error: BaseException) -> None:
    """Raise the lack of disk, memory or file handles behind an error. A refusal would stay cached after its end."""
    if fault := _shortage_behind(error):
        raise fault from None


def _shortage_behind(error: BaseException | None) -> BaseException | None:
    """Return the innermost cause of the error that is a lack of disk, memory or file handles, or None."""
    innermost = None
    while error:
        innermost = error if _is_shortage(error) else innermost
        error = error.__cause__ or error.__context__
    return innermost


def _is_shortage(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES
    return isinstance(error, MemoryError | NoRoomError) or (isinstance(error, Exception) and is_out_of_memory(error))


def describe(
    format: str, config: Mapping[str, Any], shapes: Mapping[str, Shape], runtime: str = _MLX_LM
) -> Description:
    """Build the model in the runtime's library, and return an unchecked description."""
    config = {key: value for key, value in without_code(config).items() if key not in _STORAGE_KEYS}
    sections = (config, *(value for value in config.values() if isinstance(value, dict)))
    depths = (value for section in sections for key, value in section.items() if re.search(r"(layers?|depth)$", key))
    # Building a model with an absurd number of layers would never end.
    if any(isinstance(depth, int) and depth > max(len(shapes), 1000) for depth in depths):
        raise UnsupportedError(
            "config.json asks for more layers than the source has tensors. Restore it from its repo."
        )
    is_in_transformers = is_language_model(config)
    if not is_in_transformers and config["model_type"] in transformers.CONFIG_MAPPING and not is_in_mlx(config):
        raise not_a_language_model(config["model_type"])
    model = _MODEL_CLASSES[runtime](config)
    description = model.describe(format, shapes)
    if is_in_transformers:
        torch_model = model if isinstance(model, TorchModel) else TorchModel(config)
        description = replace(description, live_names=torch_model.live_names(description.entries))
    return description


def _runtimes_to_try(request: DerivationRequest) -> list[str]:
    """Return the runtimes to derive from, in order. mlx-lm is not among them if it would lose a usable tower."""
    loader, config = _loader_of(request.format), request.config
    if loader == _TRANSFORMERS:
        return [loader]
    if loader != _MLX_LM:
        raise Underivable(f"nothing can be derived from {loader}")
    if has_tower(request.shapes):
        if not find_spec("mlx_vlm") and (is_language_model(config) or is_in_mlx(config)):
            raise UnsupportedError(
                f"No plugin describes {config['model_type']}, and its vision tower can be derived only from mlx-vlm, "
                "which is not installed. Run `pip install mlx-vlm`, or give --drop vision to convert the text model."
            )
        return [_MLX_VLM if is_in_mlx_vlm(config) else _MLX_LM]
    known = {_MLX_LM: is_in_mlx(config), _MLX_VLM: is_in_mlx_vlm(config)}
    return [runtime for runtime in known if known[runtime]] or [_MLX_LM]


def _derive_and_check(request: DerivationRequest) -> Description:
    """Describe the source from the first runtime in which a shrunken copy passes its check."""
    config = with_is_causal(request.config, reads_bidirectional(request.config["model_type"]))
    faults = []
    for runtime in _runtimes_to_try(request):
        try:
            description = _checked(describe(request.format, config, request.shapes, runtime), config)
        except Underivable as error:
            _raise_if_shortage(error)
            faults.append(error)
            continue
        if runtime != _TRANSFORMERS and has_tower(request.shapes) and not description.tower:
            note = f"The vision tower is left out, because mlx-vlm {version(_MLX_VLM)} has none for this family."
            return replace(description, notes=(note,))
        return description
    raise faults[0]


def _checked(description: Description, source_config: Mapping[str, Any]) -> Description:
    """Check the description on the first shrunken copy that can be run. Return it with what the check found."""
    faults = []
    for config in _shrunken_configs(source_config, description):
        try:
            return _check(description, config)
        except NotChecked as error:  # Shrinking may have broken a relation between two sizes, so try the next config.
            faults.append(error)
        except Failed as error:
            raise Underivable(f"a shrunken copy fails its check in {description.runtime}: {error}") from error
    raise Underivable(f"no shrunken copy of it could be checked: {faults[0]}") from faults[0]


def _shrunken_configs(config: Mapping[str, Any], description: Description) -> Iterator[dict[str, Any]]:
    """Yield shrunken configs to try, the smallest first.

    Each result has the keys of `config`, and those of the description's defaults that had to shrink.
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
    # Limits matter only for MLX. In the other formats, transformers runs both the source and the output.
    has_two_libraries = runtime != _TRANSFORMERS and is_in_transformers
    wide = widened(config) if has_two_libraries else config
    tolerance = HALF_TOLERANCE if runtime == _TRANSFORMERS else MLX_TOLERANCE
    evidence = [
        f"No plugin describes {config['model_type']}, so it was derived from {runtime} {version(runtime)}.",
        f"A shrunken random copy was converted and run there on {len(TOKENS)} tokens, and its logits were within "
        f"{tolerance:.1%} of its source's in {_TRANSFORMERS if is_in_transformers else runtime}.",
    ]
    differences = []
    with _converted_copy(description, wide, TOKENS) as copy:
        model = copy.compare(runtime)
        may_run_in_both = runtime == _MLX_VLM and description.tower and is_in_mlx(config)
        others = [_MLX_LM] if may_run_in_both and copy.passes(_MLX_LM) else []
        if description.tower and runtime == _TRANSFORMERS:
            evidence.append("No image was run.")
        elif description.tower and not is_in_transformers:
            evidence.append(_check_tower_tensors(copy, model, description))
        elif description.tower:
            try:
                evidence.append(_check_image(copy, model))
            except (Failed, NotChecked) as error:
                differences.append(_difference(error, f"{runtime} sees an image as transformers does", str(error)))
    if any("audio" in entry.name for entry in description.tower):
        evidence.append("No audio was run.")
    passed = []
    for limit in limits_of(config) if has_two_libraries else ():
        candidates, others = others, []  # If no copy can be made, none of them has passed.
        try:
            with _converted_copy(description, with_changes(wide, limit.changes), LONG_TOKENS) as copy:
                others = [other for other in candidates if copy.passes(other, limit.steps)]
                copy.compare(runtime, limit.steps)
            passed.append(limit.name)
        except (Failed, NotChecked) as error:
            setting = f"the config's {limit.name}"
            mismatch = f"{runtime} does not follow {setting} as transformers does, so the two differ in a long text."
            differences.append(_difference(error, f"{runtime} follows {setting}", mismatch))
    if passed:
        evidence.append(f"The check passed on {len(LONG_TOKENS)} tokens, with {listed(passed)} lowered to {LOW_LIMIT}.")
    evidence += [f"The checks with text passed in {other} {version(other)} too." for other in others]
    return replace(
        description, evidence=" ".join(evidence), differences=tuple(differences), other_runtimes=tuple(others)
    )


def _difference(error: Failed | NotChecked, claim: str, mismatch: str) -> str:
    """Return `mismatch` if a check has failed, or else a sentence that says why the `claim` could not be checked."""
    _raise_if_shortage(error)
    return mismatch if isinstance(error, Failed) else f"It could not be checked that {claim}: {str(error).rstrip('.')}."


@dataclass(frozen=True)
class _ConvertedCopy:
    """A shrunken copy and its conversion. `reference` is the copy's logits for `tokens`, in `reference_library`."""

    source: Path
    output: Path
    tokens: Sequence[int]
    reference: np.ndarray
    reference_library: str
    torch_model: Any

    def compare(self, runtime: str, steps: int = 0) -> Any:
        """Check the output's logits in a runtime. Return the loaded model, if the runtime is one of MLX."""
        try:
            if runtime == _TRANSFORMERS:
                mlx_model, logits = None, loading.run_in_subprocess(self.output, runtime, self.tokens)
            else:
                mlx_model = loading.load_in_mlx(self.output, runtime)
                logits = run_as_generation(mlx_model, runtime, self.tokens, steps=steps)
            distance = logit_distance(logits, self.reference)
        except Exception as error:
            raise NotChecked(f"{runtime} cannot run the output: {brief(error)}") from error
        if not distance < (HALF_TOLERANCE if runtime == _TRANSFORMERS else MLX_TOLERANCE):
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
            _raise_if_shortage(error)
            return False
        return True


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
        lookup.being_checked[replace(request, config=json.loads(json.dumps(config))).key] = small
        try:
            with without_after_conversion_hooks():
                plan = convert(source, output=output, format=description.format, method="rtn").plan
            if reason := plan.artifacts[0].unfit_runtimes.get(runtime):
                raise ValueError(reason)
        except Exception as error:
            raise NotChecked(f"it does not convert for {runtime}: {brief(error)}") from error
        finally:
            lookup.being_checked.clear()
        yield _ConvertedCopy(source, output, tokens, reference, _TRANSFORMERS if torch_model else runtime, torch_model)


def _reference(source: Path, description: Description, tokens: Sequence[int]) -> tuple[Any, np.ndarray]:
    """Return a shrunken copy as a transformers model, with its logits. Without that model, the runtime gives them."""
    if is_language_model(description.config):
        try:
            return reference_in_transformers(source, tokens)
        except BadShrunkenSource as error:
            raise NotChecked(error.finding) from error
    try:
        return None, run_as_generation(loading.load_in_mlx(source, description.runtime), description.runtime, tokens)
    except Exception as error:
        raise NotChecked(f"{description.runtime} fails on it: {brief(error)}") from error


def _check_image(copy: _ConvertedCopy, model: Any) -> str:
    """Check the logits of mlx-vlm's `model` for a prompt with an image. Return the sentence that reports the check."""
    if (distance := image_distance(copy.torch_model, model)) < MLX_TOLERANCE:
        return "With an image, they were as close."
    with exact_gelu(copy.torch_model, model):
        if image_distance(copy.torch_model, model) < MLX_TOLERANCE:
            return f"With an image, they differed by {distance:.1%}, only because mlx-vlm approximates GELU otherwise."
    raise Failed(f"With an image, the logits of mlx-vlm differ from those of transformers by {distance:.1%}.")


def _check_tower_tensors(copy: _ConvertedCopy, model: Any, description: Description) -> str:
    """Check that mlx-vlm's `model` has the tower that mlx-vlm loads from the unconverted copy. Report the check."""
    stock = loading.load_in_mlx(copy.source, _MLX_VLM)
    converted, expected = (dict(tree_flatten(each.parameters())) for each in (model, stock))
    for name in (description.names.get(entry.name, entry.name) for entry in description.tower):
        if not np.array_equal(converted[name], expected[name]):
            raise Failed(f"{folded(name)} differs from the unconverted copy's")
    return "The tower's tensors were equal. No image was run, because transformers lacks the family."


def _describe_shrunken(description: Description, config: dict[str, Any]) -> tuple[DerivationRequest, Description]:
    """Describe the shrunken copy with this config. Raise `NotChecked` if more than sizes differ from `description`."""
    try:
        model, entries = _MODEL_CLASSES[description.runtime](config), [*description.entries, *description.tower]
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


if __name__ == "__main__":
    received = msgspec.convert(json.loads(Path("request.json").read_bytes()), DerivationRequest)
    Path("answer.json").write_text(json.dumps(asdict(answer(received))))
