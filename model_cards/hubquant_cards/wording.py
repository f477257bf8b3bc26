"""What a card says differently for each format. The format itself provides it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FormatWording:
    title: str  # Follows "quantized".
    stored_beside_codes: str
    library: str  # For the Hub's `library_name`, unless transformers loads the model.
    packages: str = ""  # What to install, if that is not the runtimes by their names.
    plain_remark: str = ""  # Follows the statement that the model was rounded plainly.
    server: str = ""  # The runtime that most readers will use, if it has a command to serve a model.
