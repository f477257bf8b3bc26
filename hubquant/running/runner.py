"""Runs a model one layer at a time, on transformers' own classes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from hubquant.errors import InputError, not_finite
from hubquant.model.configs import cleaned_config
from hubquant.model.entries import Part, Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight
from hubquant.running import attention
from hubquant.running.activations import Activations
from hubquant.running.experts import Enough, Experts
from hubquant.running.machine import release_memory
from hubquant.running.reading import Reader, Values, as_tensor
from hubquant.running.sizes import BATCH_TOKENS
from hubquant_kernels import all_finite

_IN_LAYER = re.compile(r"\.layers\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Layer:
    """A decoder layer with its weights in memory. `linears` has, by weight id, a module for each matrix of a weight.

    `values` reads its weights as they were, at no cost in requests.
    """

    index: int
    module: nn.Module
    linears: Mapping[str, Sequence[nn.Module]]
    arguments: Callable[[torch.Tensor], tuple[tuple[Any, ...], dict[str, Any]]]
    values: Values

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        args, kwargs = self.arguments(hidden)
        output = self.module(hidden, *args, **kwargs)
        return output[0] if isinstance(output, tuple) else output  # type: ignore[no-any-return]

    def advance(self, states: Activations, into: Activations) -> Activations:
        """Run every sample through the layer."""
        with torch.no_grad():
            for batch in states.batches():
                into[batch] = self(states[batch])
        return into


class _StandIn(nn.Module):
    """Takes a layer's place in the real forward pass, to learn its arguments or to give its result."""

    def __init__(self) -> None:
        super().__init__()
        self.call: tuple[torch.Tensor, tuple[Any, ...], dict[str, Any]]
        self.result: torch.Tensor | None = None

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.call = hidden_states, args, kwargs
        return hidden_states if self.result is None else self.result


class Runner:
    """The text model, built without weights. Each part gets them from a `Reader` only while it is in use."""

    def __init__(self, inventory: Inventory, device: torch.device, dtype: torch.dtype) -> None:
        self.inventory, self.device, self.dtype = inventory, device, dtype
        text = [weight for weight in inventory.weights if weight.part is Part.TEXT]
        roles = {weight.module.role: weight for weight in text if weight.module}
        try:
            self.embedding = roles[Role.EMBEDDING]
            self.head = roles.get(Role.HEAD, self.embedding)
            self.by_layer: dict[int, list[Weight]] = defaultdict(list)
            outside: list[Weight] = []
            for weight in text:
                found = _IN_LAYER.search(weight.id)
                (self.by_layer[int(found[1])] if found else outside).append(weight)
            (self.final_norm,) = [weight for weight in outside if not weight.module]
            self._build()
        except (KeyError, ValueError, AttributeError, TypeError, IndexError) as error:
            raise InputError(
                f"transformers cannot run {inventory.checkpoint.config['model_type']} from these tensors, and "
                "calibration (also a recipe's), --measure and evaluation run the model. With --method rtn, every "
                "preset and recipe works for it, and so do `plan`, `verify` and `push`."
            ) from error

    def _build(self) -> None:
        inventory = self.inventory
        settings = cleaned_config(inventory.in_transformers.config(inventory.checkpoint), inventory.weights)
        config = transformers.AutoConfig.for_model(**deepcopy(settings)).get_text_config()
        with torch.device("meta"):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype).eval()
            if config._attn_implementation == "sdpa":
                config._attn_implementation = attention.NAME
            self.body = self.model.base_model
            self.layers = list(self.body.layers)
            for index, layer in enumerate(self.layers):
                self._adapt_experts(layer, self.by_layer[index])
                filled = {name for weight in self.by_layer[index] for name, _ in self._places(weight)}
                if filled != layer.state_dict().keys():
                    raise KeyError(filled ^ layer.state_dict().keys())
        self.model.requires_grad_(False)
        self.body.rotary_emb = type(self.body.rotary_emb)(config).to(self.device)
        self.stand_ins = [_StandIn() for _ in self.layers]
        self.body.layers = nn.ModuleList(self.stand_ins)
        self.model.lm_head = nn.Linear(
            self.head.columns, self.head.shape[0], bias=False, device="meta", dtype=self.dtype
        )
        self._traced: torch.Size | None = None

    def _adapt_experts(self, layer: nn.Module, weights: Sequence[Weight]) -> None:
        if stack := next((weight for weight in weights if weight.each), None):
            name = self._live_name(stack.id).rpartition(".")[0]
            count, inner, hidden = stack.shape
            layer.set_submodule(name, Experts(count, hidden, inner, layer.get_submodule(name)).to(self.dtype))
        layer.requires_grad_(False)

    def _live_name(self, name: str) -> str:
        """Within its layer."""
        return _IN_LAYER.split(self.inventory.in_transformers.name(self.inventory.checkpoint, name))[2]

    def _places(self, weight: Weight) -> list[tuple[str, int]]:
        """The layer's tensor that holds each piece, and the piece's first row there."""
        if weight.each:
            return [(f"{self._live_name(weight.id)}.{expert}.weight", 0) for expert in range(weight.shape[0])]
        if not weight.module:
            return [(self._live_name(weight.id), 0)]
        return [(self._live_name(piece.tensor), piece.start) for piece in weight.pieces]

    def states(self, place: Path, tokens: torch.Tensor, width: int | None = None) -> Activations:
        """Room for the hidden states of `tokens`, or for vectors of another `width`."""
        shape = tokens.shape[1], width or self.embedding.columns
        return Activations(place, len(tokens), shape, self.dtype, self.device)

    def embed(self, folder: Path, tokens: torch.Tensor, reader: Reader) -> Activations:
        """Looks the tokens up in one pass over the embedding, whatever their order."""
        embedded, ids = self.states(folder, tokens), tokens.flatten().numpy()
        for first, block in reader.blocks(self.embedding, stop=int(ids.max()) + 1):
            found = np.flatnonzero((first <= ids) & (ids < first + len(block)))
            for start in range(0, len(found), BATCH_TOKENS):
                positions = found[start : start + BATCH_TOKENS]
                if not all_finite(rows := block[ids[positions] - first]):
                    raise not_finite(self.embedding.pieces[0].tensor)
                embedded.set_tokens(positions.tolist(), as_tensor(rows))
        return embedded

    def inputs(self, folder: Path, tokens: torch.Tensor, reader: Reader) -> Activations:
        """The hidden states that enter the first layer."""
        states = self.embed(folder, tokens, reader)
        for batch in states.batches():
            states[batch] = self.enter(states[batch])
        return states

    def enter(self, embedded: torch.Tensor) -> torch.Tensor:
        """The first layer's input. The real forward pass makes it, and with it every layer's other arguments."""
        stop = self.body.norm.register_forward_pre_hook(_stop)
        # Some models scale inside the embedding module, which this pass does not go through.
        scale = getattr(self.body.get_input_embeddings(), "scalar_embed_scale", 1.0)
        with suppress(Enough), stop:
            self.body(inputs_embeds=embedded * scale, use_cache=False)
        self._traced = embedded.shape
        return self.stand_ins[0].call[0]

    @contextmanager
    def layer(self, index: int, reader: Reader) -> Iterator[Layer]:
        def arguments(hidden: torch.Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
            if hidden.shape != self._traced:
                self.enter(hidden.detach())
            return self.stand_ins[index].call[1:]

        def values(weight: Weight, start: int, stop: int) -> np.ndarray:
            return held[0](weight, start, stop)

        held = [reader.holding(self.by_layer[index])]  # Emptied below, as callers' variables outlive the layer.
        module = self.layers[index].to_empty(device=self.device)
        try:
            tensors, linears = module.state_dict(), {}
            for weight in self.by_layer[index]:
                places = self._places(weight)
                for number, (name, first) in enumerate(places):
                    _fill(tensors[name], first, weight.as_stored, number, values)
                if weight.module and all(tensors[name].shape == weight.shape[-2:] for name, _ in places):
                    linears[weight.id] = [module.get_submodule(name.removesuffix(".weight")) for name, _ in places]
            del tensors
            yield Layer(index, module, linears, arguments, values)
        finally:
            held.clear()
            module.requires_grad_(False).zero_grad()
            module.to("meta")
            release_memory()

    def load_norm(self, reader: Reader) -> nn.Module:
        """The final norm. Its output is the head's input."""
        values = reader.holding([self.final_norm])
        _fill(self.body.norm.to_empty(device=self.device).weight.data, 0, self.final_norm.as_stored, 0, values)
        return self.body.norm  # type: ignore[no-any-return]

    def load_head(self, reader: Reader) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function from the last layer's output to logits, through whatever scaling the model has."""
        norm = self.load_norm(reader).get_parameter("weight").clone()
        head = torch.empty(self.head.shape, device=self.device, dtype=self.dtype)
        for first, block in reader.blocks(self.head):
            if not all_finite(block):
                raise not_finite(self.head.pieces[0].tensor)
            head[first : first + len(block)] = as_tensor(block)

        def logits(hidden: torch.Tensor) -> torch.Tensor:
            self.stand_ins[-1].result, self._traced = hidden, None
            try:
                weights = {"lm_head.weight": head, f"{self.model.base_model_prefix}.norm.weight": norm}
                inputs = {"inputs_embeds": hidden.detach(), "use_cache": False}
                return torch.func.functional_call(self.model, weights, (), inputs).logits.float()  # type: ignore[no-any-return]
            finally:
                self.stand_ins[-1].result = None

        return logits


def _stop(*_: object) -> None:
    raise Enough


def _fill(target: torch.Tensor, first: int, weight: Weight, piece: int, values: Values) -> None:
    """Copy a piece into a live tensor from row `first` on."""
    rows, offset = target.view(-1, target.shape[-1]), piece * weight.piece_rows
    step = weight.piece_rows if weight.axes else max(1, (1 << 20) // weight.columns)
    for start in range(0, weight.piece_rows, step):
        block = values(weight, offset + start, offset + min(start + step, weight.piece_rows))
        if block.dtype.kind != "i" and not all_finite(block):
            raise not_finite(weight.pieces[piece].tensor)
        rows[first + start : first + start + len(block)] = as_tensor(block)
