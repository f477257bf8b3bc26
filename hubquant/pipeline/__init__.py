"""The commands, and the path of a conversion from its options to a finished folder or repo.

Start at `commands/convert.py`. `preparing.py` turns the options into a `PlannedConversion`, and `execute.py` takes that
through every step.

- Planning: `checked_options`, `given_imatrix`, `preparing`, `rungs`, `planned`, `plan_report`, `defaults`.
- Several conversions: `ladder`, `size_search`.
- Copies from earlier runs: `recorded_choices`, `reusing`, `refreshing`.
- Converting: `execute`, `active_conversion`, `sinks`, `downloading`, `disk_needs`, `shard_maker`, `cluster`, `writing`.
- Running the model on the way: `lockstep`, `calibrating`, `importance_store`, `shard_outlet`.
- Evaluating and verifying: `evaluation_request`, `evaluator`, `finished_evaluation`, `output_checks`, `foreign`.
- Everything that writes to the Hub: `pushing`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hubquant.pipeline import pushing as pushing
else:

    def __getattr__(name):
        """Import `pipeline.pushing` on first use, because it loads the Hub's client, which is slow to import."""
        if name == "pushing":
            return import_module("hubquant.pipeline.pushing")
        raise AttributeError(f"module 'hubquant.pipeline' has no attribute {name!r}")
