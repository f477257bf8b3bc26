"""Refusals that more than one stage gives."""

from hubquant.errors import InputError
from hubquant.values.text import quoted_glob


def untied(copy: str, original: str) -> InputError:
    return InputError(
        f"config.json ties {copy} to {original}, but they differ. Set tie_word_embeddings to false there, "
        f"or --drop {quoted_glob(copy)} to use the embedding."
    )
