"""The child process that derives a family: it reads request.json in its working directory, and writes result.json.

It tries each runtime that may know the family. If none passes its check, it words the refusal and finds a remedy.
"""

import json
from dataclasses import asdict, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import msgspec

from hubquant.errors import UnsupportedError
from hubquant.model.configs import with_is_causal
from hubquant.model.entries import is_in_tower
from hubquant.plugin_tools.deriving.describing import describe
from hubquant.plugin_tools.deriving.description import Description, Underivable, has_tower
from hubquant.plugin_tools.deriving.from_mlx import is_in_mlx
from hubquant.plugin_tools.deriving.from_mlx_vlm import is_in_mlx_vlm
from hubquant.plugin_tools.deriving.from_transformers import is_language_model, reads_bidirectional
from hubquant.plugin_tools.deriving.lookup import DerivationRequest, DerivationResult
from hubquant.plugin_tools.deriving.shortages import raise_if_shortage
from hubquant.plugin_tools.deriving.shrunken_check import check_description
from hubquant.plugin_tools.loading import MLX_LM, MLX_VLM, TRANSFORMERS, quiet_transformers
from hubquant.registry import load_plugins

_PLUGIN_ADVICE = "a plugin (see `hubquant plugins new --help`)"


def derive_or_refuse(request: DerivationRequest) -> DerivationResult:
    """Return a checked description, or the message that refuses the source. Raise if disk or memory ran out."""
    try:
        with quiet_transformers():
            return DerivationResult(_derive_and_check(request))
    except (UnsupportedError, Underivable) as error:
        raise_if_shortage(error)
        if isinstance(error, UnsupportedError):
            return DerivationResult(refusal=str(error))
        reason = str(error).replace(".)", ")").rstrip(".").replace(". ", "; ")  # It may quote whole sentences.
    return DerivationResult(
        refusal=f"No plugin describes {request.config['model_type']}, and it cannot be derived for the "
        f"{request.format} format, because {reason}. {_remedy(request)}"
    )


def _remedy(request: DerivationRequest) -> str:
    """Return the sentence that says what would work for a source that cannot be derived."""
    if _main_loader(request.format) == MLX_LM and has_tower(request.shapes):
        text_only = {name: shape for name, shape in request.shapes.items() if not is_in_tower(name)}
        if _is_derivable(replace(request, shapes=text_only)):
            return f"Give --drop vision to convert the text model alone, or keep the tower with {_PLUGIN_ADVICE}."
    for format in (name for name in load_plugins().formats if _main_loader(name) == TRANSFORMERS):
        if format != request.format and _is_derivable(replace(request, format=format)):
            return f"Use --format {format}, or write {_PLUGIN_ADVICE}."
    return f"It needs {_PLUGIN_ADVICE}."


def _is_derivable(request: DerivationRequest) -> bool:
    """Return whether the source can be derived, and passes every check."""
    try:
        with quiet_transformers():
            return not _derive_and_check(request).differences
    except (UnsupportedError, Underivable) as error:
        raise_if_shortage(error)
        return False


def _main_loader(format: str) -> str:
    return load_plugins().formats[format].runtimes[0].name


def _runtimes_to_try(request: DerivationRequest) -> list[str]:
    """Return the runtimes to derive from, in order. mlx-lm is left out if it would lose a usable tower."""
    loader, config = _main_loader(request.format), request.config
    if loader == TRANSFORMERS:
        return [loader]
    if loader != MLX_LM:
        raise Underivable(f"only a plugin can describe a family for {loader}")
    if has_tower(request.shapes):
        if not find_spec("mlx_vlm") and (is_language_model(config) or is_in_mlx(config)):
            raise UnsupportedError(
                f"No plugin describes {config['model_type']}, and its vision tower can be derived only from mlx-vlm, "
                "which is not installed. Run `pip install mlx-vlm`, or give --drop vision to convert the text model."
            )
        return [MLX_VLM if is_in_mlx_vlm(config) else MLX_LM]
    known = {MLX_LM: is_in_mlx(config), MLX_VLM: is_in_mlx_vlm(config)}
    return [runtime for runtime in known if known[runtime]] or [MLX_LM]


def _derive_and_check(request: DerivationRequest) -> Description:
    """Describe the source from the first runtime in which a shrunken copy passes its check."""
    config = with_is_causal(request.config, reads_bidirectional(request.config["model_type"]))
    errors = []
    for runtime in _runtimes_to_try(request):
        try:
            description = check_description(describe(request.format, config, request.shapes, runtime), config)
        except Underivable as error:
            raise_if_shortage(error)
            errors.append(error)
            continue
        if runtime != TRANSFORMERS and has_tower(request.shapes) and not description.tower:
            note = f"The vision tower is left out, because mlx-vlm {version(MLX_VLM)} has none for this family."
            return replace(description, notes=(note,))
        return description
    raise errors[0]


if __name__ == "__main__":
    received = msgspec.convert(json.loads(Path("request.json").read_bytes()), DerivationRequest)
    Path("result.json").write_text(json.dumps(asdict(derive_or_refuse(received))))
