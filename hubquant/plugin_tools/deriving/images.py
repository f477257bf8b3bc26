"""Builds a prompt with a random image for a shrunken copy, and compares mlx-vlm's logits for it with transformers'.

The family's image processor is not used: it needs the repo's settings, and often torchvision. The arguments of
transformers' `get_image_features` tell which of a few layouts of pixels the tower takes.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from inspect import signature
from typing import Any
from unittest import mock

import numpy as np
import torch
from mlx.nn.layers.activations import GELU

from hubquant.plugin_tools.comparing import logit_distance
from hubquant.plugin_tools.loading import MLX_VLM, run_as_generation
from hubquant.plugin_tools.outcomes import NotChecked, summarize
from hubquant.plugin_tools.shrinking import TOKENS, side_length

_CHANNELS = 3
_GRID = (8, 12)  # Patches, for towers that take any size. An oblong image shows whether rows and columns are confused.
_TOKENS_BEFORE, _TOKENS_AFTER = TOKENS[:4], TOKENS[4:12]
_START_KEYS = ("vision_start_token_id", "image_start_token_id", "boi_token_id", "im_start_id", "image_start_id")
_END_KEYS = ("vision_end_token_id", "image_end_token_id", "eoi_token_id", "im_end_id", "image_end_id")

Inputs = dict[str, Any]


@dataclass(frozen=True)
class ImagePrompt:
    """A prompt's tokens, the image in the arguments that mlx-vlm takes, and transformers' logits for both."""

    tokens: list[int]
    inputs: Inputs
    logits: np.ndarray


def image_distance(torch_model: Any, mlx_model: Any) -> float:
    """Return how far the logits of mlx-vlm's model are from transformers' for an image, or raise `NotChecked`."""
    prompt = image_prompt(torch_model)
    try:
        return logit_distance(run_as_generation(mlx_model, MLX_VLM, prompt.tokens, prompt.inputs), prompt.logits)
    except Exception as error:
        raise NotChecked(f"it fails on the image ({summarize(error)})") from error


@contextmanager
def exact_gelu(torch_model: Any, mlx_model: Any) -> Iterator[None]:
    """Make both models' towers compute GELU exactly.

    mlx-vlm often approximates GELU in another way than transformers, which moves logits by up to 2%. A tolerance that
    allowed for this would also pass a tower with a misplaced tensor.
    """
    with ExitStack() as patches:
        for name, module in torch_model.named_modules():
            if "GELU" in type(module).__name__ and "language_model" not in name and "text_model" not in name:
                patches.enter_context(mock.patch.object(module, "forward", torch.nn.functional.gelu))
        for name, module in mlx_model.named_modules():
            if isinstance(module, GELU) and "language_model" not in name:
                patches.enter_context(mock.patch.object(module, "_approx", "none"))
        yield


def image_prompt(model: Any) -> ImagePrompt:
    """Return a prompt with the first layout of pixels that a transformers model accepts, or raise `NotChecked`."""
    errors: list[Exception] = []
    try:
        for image in _image_layouts(model):
            try:
                return _prompt_with(model, image)
            except Exception as error:
                errors.append(error)
    except Exception as error:
        errors.append(error)
    raise NotChecked(f"transformers accepts none of the images tried ({summarize(errors[0])})") from errors[0]


def _image_layouts(model: Any) -> Iterator[Inputs]:
    """Yield a random image in each layout that the model may take, as the arguments of its `forward`."""
    config, arguments = model.config.vision_config, signature(model.forward).parameters
    rng, (rows, columns) = np.random.default_rng(0), _GRID

    def pixels(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def setting(*keys: str) -> Any:
        return side_length(next((value for key in keys if (value := getattr(config, key, None))), 1))

    patch, size, count = setting("model_patch_size", "patch_size"), setting("image_size"), rows * columns
    patch_values, square = _CHANNELS * patch * patch, (_CHANNELS, size, size)
    if "image_grid_thw" in arguments:
        grid = {"image_grid_thw": np.array([[1, rows, columns]])}
        yield grid | {"pixel_values": pixels(count, patch_values * setting("temporal_patch_size", "patch_temporal"))}
        yield grid | {"pixel_values": pixels(count, _CHANNELS, patch, patch)}
    elif "image_grid_hw" in arguments:
        yield {"pixel_values": pixels(count, patch_values), "image_grid_hw": np.array([_GRID])}
    elif "spatial_shapes" in arguments:
        shapes = {"spatial_shapes": np.array([_GRID]), "pixel_attention_mask": np.ones((1, count), np.int64)}
        yield shapes | {"pixel_values": pixels(1, count, patch_values)}
    elif "target_sizes" in arguments:
        yield {"pixel_values": pixels(1, _CHANNELS, patch, count * patch), "target_sizes": np.array([_GRID], np.int32)}
    elif "image_token_pooling" in arguments:  # Each token pools 2 by 2 patches of one crop.
        side = size // patch // 2
        pooling = np.arange(4 * side**2).reshape(side, 2, side, 2).transpose(0, 2, 1, 3).reshape(-1, 4)
        crops = {"image_grids": np.array([[side, side, 0, 0]]), "image_num_crops": np.array([1])}
        yield crops | {"pixel_values": pixels(1, (size // patch) ** 2, patch_values), "image_token_pooling": pooling}
    elif "image_position_ids" in arguments:
        pooled = setting("pooling_kernel_size")
        for scale in (1, pooled):
            positions = np.indices((2 * scale, 3 * scale)).reshape(2, -1).T[None, :, ::-1].copy()
            yield {"pixel_values": pixels(1, positions.shape[1], patch_values), "image_position_ids": positions}
    elif "aspect_ratio_ids" in arguments:
        tiles = config.max_num_tiles
        ratio = {"aspect_ratio_ids": np.array([[1]]), "aspect_ratio_mask": np.eye(1, tiles, dtype=np.int64)[None]}
        yield ratio | {"pixel_values": pixels(1, 1, tiles, *square)}
    elif pinpoints := getattr(model.config, "image_grid_pinpoints", None):  # An overview, and the tiles of a grid.
        height, width = pinpoints[0]
        tiles = 1 + (height // size) * (width // size)
        yield {"pixel_values": pixels(1, tiles, *square), "image_sizes": np.array([[height, width]])}
    else:
        if "pixel_attention_mask" in arguments:
            for mask in ((1, 1, size, size), (1, 1)):  # It marks real pixels, or real tiles.
                yield {"pixel_values": pixels(1, 1, *square), "pixel_attention_mask": np.ones(mask, bool)}
        yield {"pixel_values": pixels(1, *square)}
        yield {"pixel_values": pixels(1, *square), "image_sizes": np.array([[size, size]])}


def _prompt_with(model: Any, image: Inputs) -> ImagePrompt:
    """Put the image between text tokens, and compute the logits. Raise if the model does not take this layout."""
    config, arguments = model.config, signature(model.forward).parameters
    with torch.no_grad():
        count = 1  # A text model that attends to the tower by cross-attention has one token for the image.
        if encode := getattr(model.base_model, "get_image_features", None):
            features = encode(**_as_tensors(image), return_dict=True).pooler_output
            count = sum(each.numel() for each in features) // config.get_text_config().hidden_size
        start, end = ([token] if (token := _first_token_id(config, keys)) else [] for keys in (_START_KEYS, _END_KEYS))
        placeholder = _first_token_id(config, ("image_patch_id", "image_token_id"))
        # A family that marks no image's start may take an image only at the start, as PaliGemma does.
        before = [*_TOKENS_BEFORE, *start] if start else []
        tokens = [*before, *[placeholder] * count, *end, *_TOKENS_AFTER]
        is_image = (np.array([tokens]) == placeholder).astype(np.int64)
        # In PaliGemma, which marks no start, the whole prompt has the token type 0.
        types = {"mm_token_type_ids": is_image, "token_type_ids": is_image * bool(start)}
        inputs = image | {key: value for key, value in types.items() if key in arguments}
        output = model(input_ids=torch.tensor([tokens]), use_cache=False, **_as_tensors(inputs))
    if not np.isfinite(logits := output.logits[0].float().numpy()).all():
        raise ValueError("its logits are not finite, perhaps because it needs a tensor that mlx-vlm drops")
    return ImagePrompt(tokens, _for_mlx_vlm(inputs, tokens.index(placeholder), count), logits)


def _first_token_id(config: Any, keys: tuple[str, ...]) -> Any:
    return next((token for key in keys if (token := getattr(config, key, None)) is not None), None)


def _as_tensors(inputs: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(value) for key, value in inputs.items()}


def _for_mlx_vlm(inputs: Inputs, first: int, count: int) -> Inputs:
    """Return the arguments that mlx-vlm's processors give for an image whose `count` tokens begin at `first`."""
    pixels = inputs["pixel_values"]
    if "target_sizes" in inputs:
        bounds = np.array([[[first, first + count]]])
        return {"pixel_values": pixels[None], "tgt_sizes": inputs["target_sizes"][None], "image_bound": bounds}
    if "image_grid_thw" in inputs and pixels.ndim == 4:
        return inputs | {"pixel_values": pixels[None]}
    if "image_grid_hw" in inputs:  # Whole images, and not their patches.
        (rows, columns), patch = _GRID, round((pixels.shape[1] / _CHANNELS) ** 0.5)
        image = pixels.reshape(rows, columns, _CHANNELS, patch, patch).transpose(2, 0, 3, 1, 4)
        return {"pixel_values": image.reshape(1, _CHANNELS, rows * patch, columns * patch)}
    return inputs
