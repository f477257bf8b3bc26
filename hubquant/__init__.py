"""Turn a Hugging Face model into a mixed-precision quantized one, verify it, write its card and publish it."""

from importlib import import_module
from typing import TYPE_CHECKING

from hubquant.errors import HubquantError, InputError, VerificationError
from hubquant.progress import Progress
from hubquant.records.comparison import Compared, Comparison
from hubquant.records.ladders import Failure, Ladder, LadderPlan
from hubquant.records.mirror_report import Mirrored, MirrorReport
from hubquant.records.reports import Conversion, Evaluation, PlanReport, Published, VerifyReport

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

if TYPE_CHECKING:
    from hubquant.commands.compare import compare
    from hubquant.commands.convert import convert
    from hubquant.commands.evaluate import evaluate
    from hubquant.commands.mirror import mirror
    from hubquant.commands.plan import plan
    from hubquant.commands.push import push
    from hubquant.commands.verify import verify
else:

    def __getattr__(name):
        """Import each command on first use, so that `--help` and plugins do not pay for numpy."""
        if name in ("compare", "convert", "evaluate", "mirror", "plan", "push", "verify"):
            return getattr(import_module(f"hubquant.commands.{name}"), name)
        raise AttributeError(f"module 'hubquant' has no attribute {name!r}")
