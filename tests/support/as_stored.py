"""Tiny checkpoints as transformers saves them, and an architecture that takes their tensors as they are.

So the runner is tested on layouts of every kind, whichever plugins are installed.
"""

import re

import torch
import transformers

from hubquant.plugin import Architecture, Kept, Linear, Role, Stored, hookimpl
from support.tiny import _write_tokenizer, edit_config, read_tensors

SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 256,
    "bos_token_id": 257,
    "eos_token_id": 258,
}
_EMBEDDING = re.compile(r"(^|\.)(wte|embed_tokens|embeddings?|embed_in|word_embeddings)$")


def write_family(folder, model_type, **settings):
    """Returns the whole model, with the random weights that the folder has."""
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto = transformers.AutoModelForImageTextToText if "text_config" in settings else transformers.AutoModelForCausalLM
    model, rng = auto.from_config(config, attn_implementation="eager").eval(), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=rng)
            is_matrix = tensor.ndim > 1
            tensor.copy_(noise * tensor.shape[-1] ** -0.5 if is_matrix else noise / 4 + int(not name.endswith("bias")))
    model.save_pretrained(folder)
    _write_tokenizer(folder, model_type)
    record_shapes(folder)
    return model


def record_shapes(folder):
    """An architecture is told the names of the tensors, and not their shapes."""
    shapes = {name: list(tensor.shape) for name, tensor in read_tensors(folder).items()}
    edit_config(folder, lambda config: config.update(shapes=shapes))


class AsStored(Architecture):
    model_types = tuple(transformers.CONFIG_MAPPING.keys())
    runtimes = {"mlx-lm": ()}

    def text(self, checkpoint):
        shapes = {name: tuple(shape) for name, shape in checkpoint.config["shapes"].items()}
        for tensor, shape in shapes.items():
            name = tensor.removesuffix(".weight")
            if re.search("vis(ual|ion)|multi_modal", name):
                continue
            if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)", name):
                each = Stored(f"{expert[1]}.{{expert}}.{expert[3]}.weight", shape)
                count = sum(each.name.format(expert=number) in shapes for number in range(len(shapes)))
                if expert[2] == "0":
                    yield Linear(f"{expert[1]}.{expert[3]}", Role.ROUTED_EXPERT, (count, *shape), (each,))
            elif len(shape) != 2 or name == tensor:
                yield Kept(tensor, shape)
            elif checkpoint.config["model_type"] == "gpt2" and ".c_" in name:
                yield Linear(name, _role(name), shape[::-1], (Stored(tensor, shape, transposed=True),))
            else:
                yield Linear(name, _role(name), shape, (Stored(tensor, shape),))

    def vision(self, checkpoint):
        for name, shape in checkpoint.config["shapes"].items():
            if re.search("vis(ual|ion)|multi_modal", name):
                yield Kept(name, tuple(shape))


def _role(name):
    if _EMBEDDING.search(name):
        return Role.EMBEDDING
    if name.endswith(("lm_head", "embed_out")):
        return Role.HEAD
    if name.endswith(("wpe", "embed_positions", "embed_tokens_per_layer")):
        return Role.TABLE
    return Role.ROUTER if name.endswith((".gate", ".router")) else Role.PROJECTION


@hookimpl
def hubquant_architectures():
    return [AsStored()]
