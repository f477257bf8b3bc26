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

# The names that are imported on first use, so that `--help` and plugins do not wait for numpy and the dataclasses.
_LAZY_NAMES = (
    "hubquant.mirroring.run.mirror",
    "hubquant.pipeline.commands.compare.compare",
    "hubquant.pipeline.commands.convert.convert",
    "hubquant.pipeline.commands.evaluate.evaluate",
    "hubquant.pipeline.commands.plan.plan",
    "hubquant.pipeline.commands.push.push",
    "hubquant.pipeline.commands.verify.verify",
    "hubquant.records.results.Compared",
    "hubquant.records.results.Comparison",
    "hubquant.records.results.Failure",
    "hubquant.records.results.Ladder",
    "hubquant.records.results.LadderPlan",
    "hubquant.records.results.Mirrored",
    "hubquant.records.results.MirrorReport",
    "hubquant.records.results.Conversion",
    "hubquant.records.results.Evaluation",
    "hubquant.records.results.PlanReport",
    "hubquant.records.results.Published",
    "hubquant.records.results.Pushed",
    "hubquant.records.results.VerifyReport",
)

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name):
        for path in _LAZY_NAMES:
            module, _, attribute = path.rpartition(".")
            if attribute == name:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'hubquant' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
