"""Tools for adding families of models.

`plugins new` starts in scaffold.py, and `plugins check` in checks.py. deriving/ describes a family that has no plugin.

`plugins check` and deriving/ test a family in the same way. shrinking.py shrinks the source's config,
random_checkpoint.py writes a copy with random weights, loading.py runs it, and comparing.py compares the logits.
"""
