"""Turn a Hugging Face model into a mixed-precision quantized one, verify it, write its card and publish it."""

from importlib import import_module
from typing import TYPE_CHECKING

from hubquant.errors import HubquantError, InputError, VerificationError
from hubquant.progress import Progress

if TYPE_CHECKING:
    from hubquant.mirroring.run import mirror
    from hubquant.pipeline.commands.compare import compare
    from hubquant.pipeline.commands.convert import convert
    from hubquant.pipeline.commands.evaluate import evaluate
    from hubquant.pipeline.commands.plan import plan
    from hubquant.pipeline.commands.push import push
    from hubquant.pipeline.commands.verify import verify
    from hubquant.records.results import (
        Compared,
        Comparison,
        Conversion,
        Evaluation,
        Failure,
        Ladder,
        LadderPlan,
        Mirrored,
        MirrorReport,
        PlanReport,
        Published,
        Pushed,
        VerifyReport,
    )

__all__ = [
    "Compared",
    "Comparison",
    "Conversion",
    "Evaluation",
    "Failure",
    "HubquantError",
    "InputError",
    "Ladder",
    "LadderPlan",
    "MirrorReport",
    "Mirrored",
    "PlanReport",
    "Progress",
    "Published",
    "Pushed",
    "VerificationError",
    "VerifyReport",
    "compare",
    "convert",
    "evaluate",
    "mirror",
    "plan",
    "push",
    "verify",
]

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name):
        """Import a function or a result class on first use, so that `--help` and plugins do not wait for numpy."""
        if name not in __all__:
            raise AttributeError(f"module 'hubquant' has no attribute {name!r}")
        if name == "mirror":
            module = "hubquant.mirroring.run"
        else:
            module = f"hubquant.pipeline.commands.{name}" if name.islower() else "hubquant.records.results"
        return getattr(import_module(module), name)

    def __dir__():
        return sorted({*globals(), *__all__})
