"""The errors that hubquant expects. Each message names the cause and the remedy."""

from collections.abc import Mapping
from typing import Any

from hubquant.redaction import redact


class HubquantError(Exception):
    """The base of all expected errors. Raised directly when the input is not at fault, as for a lost network.

    Credentials are removed from the message.
    """

    exit_status = 1

    def __init__(self, *message: object) -> None:
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in message))


class InputError(HubquantError):
    """Bad usage or bad input."""

    exit_status = 2


class UnsupportedError(InputError):
    """hubquant cannot convert this source with any options."""


class TableMismatchError(InputError):
    """A source's tensors do not fit its architecture's table.

    The message blames the source. `table_advice` is for a plugin's author, who has more reason to doubt the table.
    """

    def __init__(self, message: str, table_advice: str = "") -> None:
        super().__init__(message)
        self.table_advice = table_advice


class NoRuntimeError(InputError):
    """The format can hold the planned model, but no runtime for the model's family would load it."""


class CannotRunError(NoRuntimeError, UnsupportedError):
    """The format's runtime cannot run this model or its tokenizer, whatever the plan."""


class NoRoomError(InputError):
    """The conversion needs more than `--max-disk` or the disk's free space. `needed` is in bytes."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


class ConfigError(InputError):
    """An architecture's code raised an error on a model's config. `__cause__` is that error."""


class HubRefusedError(InputError):
    """The Hub has refused a request, for a reason that the user can fix."""


class SourceValueError(InputError):
    """The source's weights cannot be converted with these settings. Only reading them shows that."""


class NotFiniteSourceError(SourceValueError):
    """A tensor of the source holds NaN or infinity, so no method can convert it."""


class Paused(HubquantError):
    """The run has reached its time limit. A later run resumes where this one stopped."""


class Outdated(HubquantError):
    """A finished copy cannot be kept or refreshed, and must be converted again. The message says why."""


class TooLossy(HubquantError):
    """A copy's measured KL divergence is over `--max-kl`, or is too high to publish by default."""

    def __init__(self, message: str, kl: float = 0.0) -> None:
        super().__init__(message)
        self.kl = kl


class VerificationError(HubquantError):
    """An output folder differs from what was written, or from what converting its source gives."""


def not_finite(tensor: str) -> InputError:
    """Return the error for a source tensor that holds NaN or infinity."""
    return NotFiniteSourceError(
        f"{tensor} holds NaN or infinity. Download the source again; if that does not help, the model is damaged."
    )


def already_quantized(config: Mapping[str, Any], evidence: str, advice: str = "") -> UnsupportedError:
    """Return the error for a quantized source. `evidence` names a tensor that shows this. `advice` ends the message."""
    settings = config.get("quantization_config")
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    kind = method or ("MLX" if "quantization" in config else "integer codes")
    return UnsupportedError(
        f"The source is already quantized ({kind}: see config.json and {evidence}), and rounding twice loses quality. "
        f"Convert the model that it was made from.{advice}"
    )
