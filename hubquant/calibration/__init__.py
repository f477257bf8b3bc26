"""Runs the model one layer at a time, to calibrate, to measure sensitivity and to evaluate.

Start with `loop.py`, which is the calibration loop. `session.py` is what the pipeline calls.

- Building the model: `skeleton`, `tracing`, `attention`, `experts`.
- Running the model: `runner`, `layer`, `layer_tables`, `routing`, `weight_reader`, `tokens`.
- Rounding a layer: `sequential`, `moments`, `rounder`, `grids`, `codebook_grids`.
- Collecting importances: `importance_pass`, `smoothing_search`.
- Measuring sensitivity: `gradients`, `sensitivity`.
- Evaluating: `kl_divergence`, `input_rounding`, `device_decoding`.
- Memory: `batching`, `memory_estimates`, `devices`, `workspace`.
- Concurrency: `torch_threads` on a CPU, `transfers` to and from a GPU.
- Interfaces to the rest of hubquant: `method`, `outlet`, `code_store`, `findings`, `resume_state`.
- How much text the defaults use: `short_texts`.

`plan` and RTN conversions use the interfaces, `short_texts`, `batching` and `memory_estimates`, so those modules
must not import torch.
"""
