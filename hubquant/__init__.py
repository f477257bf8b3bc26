"""Turn a Hugging Face model into a mixed-precision quantized one, verify it, write its card and publish it."""

from importlib import import_module
from typing import TYPE_CHECKING

from hubquant.errors import HubquantError, InputError, VerificationError
from hubquant.progress import Progress
from hubquant.values.mirror_report import Mirrored, MirrorReport
from hubquant.values.reports import Conversion, Evaluation, PlanReport, Published, VerifyReport

__all__ = [
    "Conversion",
    "Evaluation",
    "HubquantError",
    "InputError",
    "MirrorReport",
    "Mirrored",
    "PlanReport",
    "Progress",
    "Published",
    "VerificationError",
    "VerifyReport",
    "convert",
    "evaluate",
    "mirror",
    "plan",
    "push",
    "verify",
]

if TYPE_CHECKING:
    from hubquant.pipeline.convert import convert
    from hubquant.pipeline.evaluate import evaluate
    from hubquant.pipeline.mirror import mirror
    from hubquant.pipeline.plan import plan
    from hubquant.pipeline.push import push
    from hubquant.pipeline.verify import verify
else:

    def __getattr__(name):
        """Import each command on first use, so that `--help` and plugins do not pay for numpy."""
        if name in ("convert", "evaluate", "mirror", "plan", "push", "verify"):
            return getattr(import_module(f"hubquant.pipeline.{name}"), name)
        raise AttributeError(f"module 'hubquant' has no attribute {name!r}")
