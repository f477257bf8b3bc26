"""Reads models from folders and from the Hub, and lays out safetensors and GGUF files.

Start at `source.py`, which reads a checkpoint's config and headers from a `FileStore` (`file_store.py`): a `Folder` or
a `HubRepo`. `read_ahead.py` and `spool.py` stream the weights. `side_files.py` reads what is copied along with them,
and `source_card.py` the metadata of the card. `container.py` is the interface of a weight file format.
"""
