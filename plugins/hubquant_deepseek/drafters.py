"""What the two kinds of drafter add to their layers. A classic one has a single layer, and DSpark several stages."""

import re
from collections.abc import Iterable, Iterator

from hubquant.plugin import Checkpoint, Dropped, Entry, Kept, Linear, Role, Stored
from hubquant_llama import Config

_STAGE = re.compile(r"mtp\.(\d+)\.")
_MARKOV = {"embed": "markov_w1", "head": "markov_w2"}  # V4.1's spelling, and that of V4 and MLX.


def stages(checkpoint: Checkpoint) -> list[int]:
    """From the tensors, because V4-Flash-0731 declares one stage and has three."""
    return sorted({int(match[1]) for match in map(_STAGE.match, checkpoint.tensors) if match})


def classic(config: Config, stage: str, body: Iterable[Entry]) -> Iterator[Entry]:
    hidden = config["hidden_size"]
    for letter in "eh":  # The next token's embedding, and the model's hidden state.
        yield Kept(f"{stage}.{letter}norm.weight", (hidden,))
        yield Linear(f"{stage}.{letter}_proj", Role.PROJECTION, (hidden, hidden))
    yield from body


def dspark(config: Config, last_stage: str, body: Iterable[Entry]) -> Iterator[Entry]:
    hidden, table = config["hidden_size"], (config["vocab_size"], config["dspark_markov_rank"])
    yield Linear("mtp.0.main_proj", Role.PROJECTION, (hidden, hidden * len(config["dspark_target_layer_ids"])))
    yield Kept("mtp.0.main_norm.weight", (hidden,))
    yield from body
    for spellings in _MARKOV.items():
        stored = tuple(Stored(f"{last_stage}.markov_head.{name}.weight", table) for name in spellings)
        yield Linear(f"{last_stage}.markov_head.{spellings[0]}", Role.MARKOV_HEAD, table, stored)
    yield Dropped("mtp.*.confidence_head.*", "mlx-vlm has no confidence head, and refuses a drafter with one")


def place_in_drafter(name: str, is_dspark: bool) -> str:
    """Where a tensor of `mtp.N` lies in mlx-vlm's drafter."""
    _, stage, rest = name.split(".", 2)
    if not is_dspark:
        return f"decoder.{rest}" if rest.removeprefix("hc_").startswith(("attn", "ffn")) else rest
    if rest.startswith("markov_head."):
        return f"markov_head.{_MARKOV[rest.partition('.')[2]]}"
    return f"stages.{stage}.{rest}"
