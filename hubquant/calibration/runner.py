"""Runs a model one layer at a time, on transformers' own classes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from hubquant.calibration.devices import is_out_of_memory, release_memory
from hubquant.calibration.layer import Layer, LayerLoader, live_tensors, replace_forward
from hubquant.calibration.layer_tables import LayerTable, split_off_tables
from hubquant.calibration.skeleton import NotRunnable, Place, build_skeleton, find_places
from hubquant.calibration.torch_threads import using_threads
from hubquant.calibration.tracing import LayerCall, trace_layers
from hubquant.calibration.weight_reader import WeightReader, finite_tensor
from hubquant.calibration.workspace import PROBE_TOKENS, Activations, Workspace
from hubquant.errors import InputError
from hubquant.model.entries import Role
from hubquant.model.inventory import Inventory
from hubquant.model.weights import Weight

ModelPart = Callable[[torch.Tensor], torch.Tensor]


class Runner:
    """The text model without weights. Each part gets its weights from a `WeightReader` only while it is in use.

    `tables` are the embedding tables, and `by_layer` has each layer's weights. `outside` has the remaining weights
    except the `head`, such as the final norm. A `LayerTable` is in none of these, because it is never loaded.
    """

    def __init__(self, inventory: Inventory, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        try:
            with using_threads(1):  # Tracing runs thousands of tiny operations, between which more threads only spin.
                self._build(inventory)
        except InputError:
            raise
        except Exception as error:  # transformers' configs and models can raise any exception.
            if is_out_of_memory(error):
                raise InputError(
                    f"{device} ran out of memory before any weight was read. Free memory, or use another --device."
                ) from error
            reason = error if isinstance(error, NotRunnable) else f"it fails with {type(error).__name__}: {error}"
            raise InputError(
                f"transformers cannot run {inventory.checkpoint.config['model_type']} layer by layer: "
                f"{' '.join(str(reason).split())[:300].rstrip('.')}. Calibration (also a recipe's), --measure and "
                "evaluation need that. With --method rtn, every preset and recipe works for this model, and so do "
                "`plan`, `verify` and `push`."
            ) from error

    def _build(self, inventory: Inventory) -> None:
        skeleton = self._skeleton = build_skeleton(inventory, self.device, self.dtype)
        self.config, self.layers = skeleton.model.config.get_text_config(), skeleton.layers
        self._places: dict[int | None, list[Place]] = defaultdict(list)
        for place in find_places(inventory, skeleton, self.device):
            self._places[skeleton.layer_of(place.tensors[0])].append(place)

        live, head = skeleton.model.state_dict(), f"{skeleton.head_name}.weight"
        names = [head, *(name for places in self._places.values() for place in places for name in place.tensors)]
        self._empty = {name: live[name] for name in names}
        self.recorder, self.layout = trace_layers(skeleton, self._empty, self.device)
        # The shape and the calls of the latest probe (under True) and of the latest batch (under False).
        self._blank_calls: dict[bool, tuple[torch.Size, list[LayerCall]]] = {}
        self._layer_tables: dict[int, list[LayerTable]] = defaultdict(list)
        for index in range(len(self.layers)) if self.layout.ids else ():
            self._places[index], self._layer_tables[index] = split_off_tables(skeleton, self._places[index])
        self.by_layer = [[place.weight for place in self._places[index]] for index in range(len(self.layers))]

        whole = {place.tensors[0]: place.weight for place in self._places[None] if place.is_whole}
        self.tables = [whole[f"{name}.weight"] for name in self.recorder.tables]
        if not (embeddings := [table for table in self.tables if table.role is Role.EMBEDDING]):
            raise NotRunnable("the architecture has no token embedding")
        self.embedding = embeddings[0]
        is_tied = all(head not in place.tensors for place in self._places[None])
        self.head = self.embedding if is_tied else whole[head]
        if self.head.shape != live[head].shape:
            raise NotRunnable(f"the source has no {head}")
        self._outside = [place for place in self._places[None] if place.weight not in (*self.tables, self.head)]
        self.outside = [place.weight for place in self._outside]

    def hidden(self, states: torch.Tensor) -> torch.Tensor:
        """Return the part of the states that is the hidden state, as one vector per token."""
        return states[..., : self.layout.hidden_size].contiguous()

    def look_up(self, table: Weight, work: Workspace, reader: WeightReader) -> Activations:
        """Look the workspace's tokens up in an embedding table, which is read once from start to end."""
        embedded, ids = work.new_activations(table.columns), work.tokens.flatten().numpy()
        step = work.chunk_size
        for first, block in reader.blocks(table, stop=int(ids.max()) + 1):
            in_block = np.flatnonzero((first <= ids) & (ids < first + len(block)))
            for start in range(0, len(in_block), step):
                positions = in_block[start : start + step]
                embedded.set_tokens(positions.tolist(), finite_tensor(block[ids[positions] - first], table))
        return embedded

    def inputs(self, work: Workspace, reader: WeightReader) -> Activations:
        """Compute the states that enter the first layer."""
        embedded, size = [self.look_up(table, work, reader) for table in self.tables], self.layout.state_size
        into = embedded[0] if self.tables[0].columns == size else work.new_activations(size)
        return self.inputs_from(embedded, work, reader, into)

    def inputs_from(
        self, embedded: Sequence[Activations], work: Workspace, reader: WeightReader, into: Activations
    ) -> Activations:
        """Compute the first layer's states from the text's rows of each table. Fill and return `into`."""
        enter = self.load_entry(reader)
        for batch in work.batches():
            into[batch] = enter([rows[batch] for rows in embedded], work.tokens[batch])
        return into

    def resumed_states(self, work: Workspace, reader: WeightReader, files: Sequence[Path]) -> list[Activations]:
        """Open the states that a stopped run has saved in `files`. Without files, compute the first layer's states."""
        saved = [work.new_activations(self.layout.state_size, file) for file in files]
        return saved or [work.retry_on_oom(partial(self.inputs, work, reader))]

    def load_entry(self, reader: WeightReader) -> Callable[[Sequence[torch.Tensor], torch.Tensor], torch.Tensor]:
        """Load what precedes the layers. Return a function from table rows and tokens to the first layer's states."""
        weights = self._load_outside(reader)
        return lambda rows, tokens: self.layout.initial_states(self.recorder.calls(rows, weights), tokens)

    @contextmanager
    def layer(
        self,
        index: int,
        reader: WeightReader,
        work: Workspace,
        experts_apart: bool = False,
        prefetch_step: int | None = 1,
    ) -> Iterator[Layer]:
        """Load a layer for the duration of the context, to run it on the workspace's tokens.

        Layer `index + prefetch_step` is read in the background, unless `prefetch_step` is None. With `experts_apart`,
        the routed experts are left out, to be loaded in batches.
        """
        places = self._places[index]
        work.readers.add(reader)
        loader = LayerLoader(self._skeleton, index, places, reader, work.batching, self.device, experts_apart)
        try:
            next_places = self._places.get(index + prefetch_step, ()) if prefetch_step else ()
            self._skeleton.assign(loader.load(self._empty, next_places))
            parts = loader.linears, loader.matrices, loader.experts, loader.stacks, loader.expert_batches
            layer = Layer(index, self.layers[index], *parts, partial(self._run_layer, index), self.layout.hidden_size)
            with ExitStack() as tables:
                for table in self._layer_tables[index]:
                    tables.enter_context(table.for_text(layer, self.layout, work, reader))
                yield layer
        finally:
            loader.release()  # A caller's variables may still refer to the layer.
            self._skeleton.assign({name: self._empty[name] for place in places for name in place.tensors})
            release_memory()

    def norms(self, index: int) -> dict[str, torch.nn.Module]:
        """Return the layer's modules whose weight is a vector, by the id of that weight."""
        return {
            place.weight.id: self._skeleton.owner_of(place.tensors[0])
            for place in self._places[index]
            if place.is_module_weight and self._empty[place.tensors[0]].ndim == 1
        }

    def load_head_inputs(self, reader: WeightReader) -> ModelPart:
        """Load what follows the layers. Return a function from the last layer's states to the head's inputs."""
        weights = self._load_outside(reader)
        return lambda states: self.recorder.head_inputs(self.layout.hidden_states(states), weights)

    def load_head(self, reader: WeightReader) -> ModelPart:
        """Load what follows the layers, and the head. Return a function from the last layer's states to logits."""
        weights = self._load_outside(reader)
        weights[f"{self._skeleton.head_name}.weight"] = self._read_head(reader)
        return lambda states: self.recorder.logits(self.layout.hidden_states(states), weights)

    def load_head_in_blocks(self, reader: WeightReader) -> ModelPart:
        """Return what `load_head` does, for a head too large to hold. Each call reads the head again."""
        weights, module = self._load_outside(reader), self.recorder.head

        def head(inputs: torch.Tensor) -> torch.Tensor:
            logits = inputs.new_empty(*inputs.shape[:-1], self.head.shape[0])
            for first, block in reader.blocks(self.head):
                logits[..., first : first + len(block)] = inputs @ finite_tensor(block, self.head).to(inputs).T
            return logits if (bias := getattr(module, "bias", None)) is None else logits.add_(bias)

        def logits(states: torch.Tensor) -> torch.Tensor:
            with replace_forward(module, head):
                return self.recorder.logits(self.layout.hidden_states(states), weights)

        return logits

    def _read_head(self, reader: WeightReader) -> torch.Tensor:
        if (decoded := reader.decode_on_device(self.head)) is not None:
            return decoded.to(self.dtype)
        head = torch.empty(self.head.shape, device=self.device, dtype=self.dtype)
        for first, block in reader.blocks(self.head):
            head[first : first + len(block)] = finite_tensor(block, self.head)
        return head

    def _run_layer(self, index: int, states: torch.Tensor) -> torch.Tensor:
        is_probe = states.shape[:2].numel() <= PROBE_TOKENS
        if is_probe not in self._blank_calls or states.shape != self._blank_calls[is_probe][0]:
            self._blank_calls[is_probe] = states.shape, self.recorder.blank_calls(states)
        call = self._blank_calls[is_probe][1][index]
        return self.layout.run_layer(index, states, call, partial(self.recorder.run_layer, index))

    def _load_outside(self, reader: WeightReader) -> dict[str, torch.Tensor]:
        stored = reader.read([place.portion for place in self._outside])
        return live_tensors(self._outside, stored, self._empty, self.device)
