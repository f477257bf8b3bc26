"""Reads LoRA adapters from peft, Unsloth or mlx-lm, and merges them into the base model while reading it.

Start at `open_adapter.py`. It reads the config (`adapter_config.py`), checks that the base is the right one
(`base_check.py`), and matches the factors to the base's tensors (`lora_factors.py`). `adapted_source.py`, `overlay.py`
and `end_token.py` then build the merged `Source`. `lora_merge.py` does the arithmetic.
"""
