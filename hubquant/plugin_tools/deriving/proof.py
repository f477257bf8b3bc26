"""Derives a description of a source, and tests the description on a shrunken copy with random weights.

The description passes if the copy converts, and the converted copy computes the same logits within a tolerance.

Some settings, such as a sliding window, take effect only beyond a number of tokens: their "limit". For MLX, the check
is repeated with each limit lowered. A mismatch there becomes a `Difference`, which the user may accept.

Run as a module, this file reads request.json in the working directory and writes answer.json.
"""

import errno
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any

import msgspec
import transformers

from hubquant.calibration.devices import is_out_of_memory
from hubquant.errors import NoRoomError, UnsupportedError
from hubquant.model.configs import ORIGINAL_CONTEXT, with_is_causal, without_code
from hubquant.model.entries import Shape
from hubquant.model.tensors import Tensor
from hubquant.pipeline.convert import convert
from hubquant.plugin_tools import loading
from hubquant.plugin_tools.deriving import lookup
from hubquant.plugin_tools.deriving.description import Description, Underivable
from hubquant.plugin_tools.deriving.from_mlx import MlxModel, is_in_mlx
from hubquant.plugin_tools.deriving.from_transformers import (
    TorchModel,
    is_language_model,
    reads_bidirectional,
    text_settings,
)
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
    write_random_checkpoint,
    write_tokenizer,
)
from hubquant.plugin_tools.verdict import Failed, NotChecked, brief
from hubquant.registry import load_plugins, without_after_conversion_hooks

Model = MlxModel | TorchModel
_STORAGE_KEYS = ("quantization", "quantization_config")
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE)

_CONTEXT = "max_position_embeddings"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# Each of these keys gives a number of tokens after which attention changes.
_WINDOW_KEYS = r"(.*_)?window(_size)?|attention_chunk_size|index_topk|floor_scale"
_LOW_LIMIT = len(TOKENS) // 4  # The check's text is longer than this limit.

Changes = dict[str, Any]


def answer(request: DerivationRequest) -> Answer:
    """Return a checked description, or the message that refuses the source. Raise if disk or memory ran out."""
    model_type = request.config["model_type"]
    try:
        with loading.quiet_transformers():
            return Answer(_derive_and_check(request))
    except (UnsupportedError, Underivable) as error:
        if fault := _shortage_behind(error):  # A refusal would stay cached after the shortage has ended.
            raise fault from None
        if isinstance(error, UnsupportedError):
            return Answer(refusal=str(error))
        return Answer(
            refusal=f"No plugin describes {model_type}, and it cannot be derived for the {request.format} format, "
            f"because {str(error).rstrip('.')}. It needs a plugin: see `hubquant plugins new --help`."
        )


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


def describe(format: str, config: Mapping[str, Any], shapes: Mapping[str, Shape]) -> tuple[Model, Description]:
    """Build the model in mlx-lm or transformers, as the format needs. Return the model and an unchecked description."""
    loader = load_plugins().formats[format].runtimes[0]
    if loader.name not in ("mlx-lm", "transformers"):
        raise Underivable(f"nothing can be derived from {loader.name}. Try --format auto-round")
    config = {key: value for key, value in without_code(config).items() if key not in _STORAGE_KEYS}
    depths = (value for key, value in (config.get("text_config") or config).items() if re.search(r"layers?$", key))
    # Building a model with an absurd number of layers would never end.
    if any(isinstance(depth, int) and depth > max(len(shapes), 1000) for depth in depths):
        raise UnsupportedError(
            "config.json asks for more layers than the source has tensors. Restore it from its repo."
        )
    is_in_transformers = is_language_model(config)
    if not is_in_transformers and config["model_type"] in transformers.CONFIG_MAPPING and not is_in_mlx(config):
        raise not_a_language_model(config["model_type"])
    model = MlxModel(config) if loader.name == "mlx-lm" else TorchModel(config)
    description = model.describe(format, shapes)
    if is_in_transformers:
        torch_model = model if isinstance(model, TorchModel) else TorchModel(config)
        description = replace(description, live_names=torch_model.live_names(description.entries))
    return model, description


def _derive_and_check(request: DerivationRequest) -> Description:
    """Describe the source, and check the description on the first shrunken copy that can be run."""
    source_config = with_is_causal(request.config, reads_bidirectional(request.config["model_type"]))
    model, description = describe(request.format, source_config, request.shapes)
    # Limits matter only for MLX. In the other formats, transformers runs both the source and the output.
    has_two_runtimes = isinstance(model, MlxModel) and is_language_model(description.config)
    faults = []
    for config in _shrunken_configs(source_config, description.config):
        widened = _with_changes(config, _widen_windows(config)) if has_two_runtimes else config
        try:
            evidence = _check_shrunken(description, widened, type(model))
        except NotChecked as error:  # Shrinking may have broken a relation between two sizes, so try the next config.
            faults.append(error)
            continue
        except Failed as error:
            raise Underivable(f"a shrunken copy fails its check in {description.runtime}: {error}") from error
        differences = _long_text_differences(description, config, widened) if has_two_runtimes else ()
        return replace(description, evidence=evidence, differences=tuple(differences))
    raise Underivable(f"no shrunken copy of it could be checked: {faults[0]}") from faults[0]


def _long_text_differences(description: Description, config: dict[str, Any], widened: dict[str, Any]) -> Iterator[str]:
    """Repeat the check with each limit of `config` lowered, and yield a message wherever the check does not pass.

    `widened` is the config that passed the check. All its limits are longer than the check's text.
    """
    for name, changes in _lower_limits(config):
        try:
            _check_shrunken(description, _with_changes(widened, changes), MlxModel)
        except Failed:
            yield f"mlx-lm does not follow the config's {name} as transformers does, so the two differ in a long text."
        except NotChecked as error:
            if fault := _shortage_behind(error):
                raise fault from None
            yield f"It could not be checked that mlx-lm follows the config's {name}: {str(error).rstrip('.')}."


def _shrunken_configs(config: Mapping[str, Any], completed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield shrunken configs to try, the smallest first. `completed` is `config` with its defaults filled in.

    Each result has the keys of `config`, and those defaults that had to shrink.
    """
    for keep_hidden_size in (False, True):
        small = shrink_sections(without_code(completed), {}, keep_hidden_size)
        small = {key: value for key, value in small.items() if key in config or value != completed.get(key)}
        yield small
        if "hidden_size" in small and config.get("intermediate_size") == 4 * completed["hidden_size"]:
            yield small | {"intermediate_size": 4 * small["hidden_size"]}  # mlx-lm may take this ratio for granted.


def _describe_shrunken(
    description: Description, config: dict[str, Any], model_class: type[Model]
) -> tuple[DerivationRequest, Description]:
    """Describe the shrunken copy with this config. Raise `NotChecked` if more than sizes differ from `description`."""
    try:
        model = model_class(config)
        shapes = _stored_shapes(
            description, {entry.name: model.shape_of(entry, description) for entry in description.entries}
        )
        small = describe(description.format, config, shapes)[1]
    except (Underivable, KeyError) as error:
        raise NotChecked(str(error)) from error
    if _without_sizes(small) != _without_sizes(description):
        raise NotChecked("its tensors are mapped differently")
    return DerivationRequest(description.format, config, shapes), small


def _check_shrunken(description: Description, config: dict[str, Any], model_class: type[Model]) -> str:
    """Write, convert and run a shrunken copy with this config. Return the sentences that report the check."""
    request, small = _describe_shrunken(description, config, model_class)
    if sum(map(prod, request.shapes.values())) > MAX_WEIGHTS:
        raise NotChecked("it does not shrink enough")
    with tempfile.TemporaryDirectory(prefix="hubquant-check-") as folder:
        source = Path(folder, "shrunken")
        write_random_checkpoint(source, config, [Tensor(name, "F32", shape) for name, shape in request.shapes.items()])
        write_tokenizer(source)
        lookup.being_checked[replace(request, config=json.loads(json.dumps(config))).key] = small
        try:
            reference_library, tolerance = _compare(source, small, Path(folder, "output"))
        finally:
            lookup.being_checked.clear()
    library = f"{description.runtime} {version(description.runtime)}"
    return (
        f"No plugin describes {config['model_type']}, so it was derived from {library}. A shrunken random copy was "
        f"converted and run there on {len(TOKENS)} tokens, and its logits were within {tolerance:.1%} of its source's "
        f"in {reference_library}."
    )


def _compare(source: Path, description: Description, output: Path) -> tuple[str, float]:
    """Convert a shrunken copy, and compare the output's logits with the copy's.

    Return the library that computed the reference logits, and the tolerance that the output met.
    """
    is_mlx, reference_library = description.runtime == "mlx-lm", "transformers"
    if is_language_model(description.config):
        try:
            torch_model, reference = reference_in_transformers(source)
        except BadShrunkenSource as error:
            raise NotChecked(error.finding) from error
    else:
        torch_model, reference_library = None, "mlx-lm"
        try:
            reference = loading.run_in_mlx(loading.load_in_mlx(source, reference_library), TOKENS)
        except Exception as error:
            raise NotChecked(f"mlx-lm fails on it: {brief(error)}") from error
    try:
        with without_after_conversion_hooks():
            unfit = (
                convert(source, output=output, format=description.format, method="rtn").plan.artifacts[0].unfit_runtimes
            )
        if reason := unfit.get(description.runtime):
            raise ValueError(reason)
        mlx_model = loading.load_in_mlx(output, description.runtime) if is_mlx else None
        if is_mlx:
            logits = loading.run_in_mlx(mlx_model, TOKENS)
        else:
            logits = loading.run_in_subprocess(output, description.runtime, TOKENS)
    except Exception as error:
        raise NotChecked(f"{description.runtime} cannot run the output: {brief(error)}") from error
    tolerance, distance = MLX_TOLERANCE if is_mlx else HALF_TOLERANCE, logit_distance(logits, reference)
    if not distance < tolerance:
        remark = describe_config_differences(torch_model, mlx_model) if torch_model else ""
        raise Failed(f"its logits differ from those of {reference_library} by {distance:.1%}. {remark}".strip())
    return reference_library, tolerance


def _stored_shapes(description: Description, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shapes of the source's tensors, given the entries' `shapes`. Fused entries are concatenated."""
    stored: dict[str, Shape] = {
        entry.name: entry.stored[0].shape if entry.stored else shapes[entry.name] for entry in description.kept
    }
    for entry in description.linears:
        layout, (count, rows, columns) = entry.stored[0], (1, *shapes[entry.name])[-3:]
        part, axis = [count, rows, columns], 1
        if layout.transposed:
            part, axis = [count, columns, rows], 1 if layout.shape[-1] == entry.shape[-2] else 2
        if "{expert}" in layout.name:
            part = [1, *part[1:]]
        shape = part if len(layout.shape) == 3 else [part[0] * part[1], part[2]]
        for name in {layout.name.replace("{expert}", str(expert)) for expert in range(count)}:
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
    return linears, {(entry.name, entry.mlx_shift, entry.mlx_axes) for entry in description.kept}, description.names


def _widen_windows(config: Mapping[str, Any]) -> Changes:
    """Return the config changes that make every attention window cover the check's whole text."""
    return {key: 2 * len(TOKENS) for key, size in _windows(config).items() if size < len(TOKENS)}


def _lower_limits(config: Mapping[str, Any]) -> Iterator[tuple[str, Changes]]:
    """Yield each limit's name, and the config changes that make the limit shorter than the check's text."""
    settings, text = text_settings(config), config.get("text_config") or config
    for key, size in _windows(config).items():
        if size < (settings.get(_CONTEXT) or size + 1):
            yield f"{key} ({size})", {key: _LOW_LIMIT}
    rope_settings = {key: text[key] for key in _ROPE_KEYS if isinstance(text.get(key), dict)}
    lowered = {key: _lower_rope_limit(rope) for key, rope in rope_settings.items()}
    changes: Changes = {key: rope for key, rope in lowered.items() if rope != rope_settings[key]}
    if changes and ORIGINAL_CONTEXT in settings:
        changes[ORIGINAL_CONTEXT] = _LOW_LIMIT
    if (settings.get("rope_parameters") or {}).get("rope_type") == "dynamic":
        changes[_CONTEXT] = _LOW_LIMIT
    if changes:
        yield "RoPE scaling", changes


def _with_changes(config: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
    """Apply changes to the text model's part of a config."""
    if text := config.get("text_config"):
        return {**config, "text_config": {**text, **changes}}
    return {**config, **changes}


def _windows(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes of the config's attention windows, by key."""
    settings = text_settings(config).items()
    return {key: size for key, size in settings if re.fullmatch(_WINDOW_KEYS, key) and type(size) is int and size > 0}


def _lower_rope_limit(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Lower the original context length in RoPE settings, which may be nested by layer type."""
    nested = {key: _lower_rope_limit(value) for key, value in rope.items() if isinstance(value, dict)}
    has_original = ORIGINAL_CONTEXT in rope or (rope.get("rope_type") or rope.get("type")) in ("llama3", "longrope")
    return {**rope, **nested, **({ORIGINAL_CONTEXT: _LOW_LIMIT} if has_original else {})}


if __name__ == "__main__":
    received = msgspec.convert(json.loads(Path("request.json").read_bytes()), DerivationRequest)
    Path("answer.json").write_text(json.dumps(asdict(answer(received))))
