"""`auto`, the default method. A plan has it until `pipeline/defaults.py` has chosen the method to use."""

from dataclasses import dataclass

from hubquant.calibration.method import AUTO, Method
from hubquant.hooks import hookimpl


@dataclass(frozen=True)
class Auto(Method):
    """A placeholder for the default method. `given` names the settings that the user gave, and the rest are chosen."""

    given: tuple[str, ...] = ()

    name = AUTO
    calibrated = False
    rounds_codebooks = True

    @property
    def used_settings(self) -> tuple[str, ...]:
        return tuple(key for key in ("calibration", "samples", "seq_len") if key in self.given)

    @property
    def must_calibrate(self) -> bool:
        """Whether the user has asked for something that plain rounding cannot give."""
        return self.settings.measure or "calibration" in self.given


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Auto()]
