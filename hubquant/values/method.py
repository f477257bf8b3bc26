"""How weights become codes, and with what data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from hubquant.errors import InputError

METHODS = ("rtn", "imatrix", "gptq", "autoround")
BATCH_TOKENS = 2048  # Tokens that go through a layer at once,
LOGIT_TOKENS = 128  # and through the head.
HESSIAN_BYTES = 1 << 30  # A layer's experts are taken in as many turns as keep their Hessians within this.
MEASURED_TOKENS = 8192  # Measuring keeps every layer's input on disk, and more tokens hardly change its choice.
EVALUATED_WINDOWS = 16

_DATA = ("calibration", "samples", "seq_len")
_USED = {
    "rtn": (),
    "imatrix": _DATA,
    "gptq": (*_DATA, "damping", "damping_step", "group_aware"),
    "autoround": (*_DATA, "iters", "batch_size", "accumulation"),
}
_FLAGS = ("calibration", "samples", "seq_len", "iters", "batch_size")


@dataclass(frozen=True)
class Method:
    """`calibration` is None for the bundled text. What sees under `fewest_tokens` of all is rounded plainly."""

    name: str = "rtn"
    measure: bool = False
    calibration: str | None = None
    samples: int = 128
    seq_len: int = 512
    iters: int = 200
    batch_size: int = 8
    accumulation: int = 1
    damping: float = 0.05
    damping_step: float = 0.01
    group_aware: bool = True
    fewest_tokens: float = 0.005

    @property
    def calibrated(self) -> bool:
        return self.name != "rtn"

    def settings(self) -> dict[str, Any]:
        """Those that this method uses, for the manifest."""
        used = (*_USED[self.name], "fewest_tokens") if self.calibrated else ()
        values = {key: value for key, value in asdict(self).items() if key in used and value is not None}
        return {"method": self.name, **({"measure": True} if self.measure else {}), **values}


def parse_method(options: Mapping[str, Any], defaults: Method) -> tuple[Method, list[str]]:
    """The method, and a note on each flag that it has no use for. `defaults` may be a recipe's."""
    name = str(options.get("method") or defaults.name).lower().replace("-", "").replace("_", "")
    if name not in METHODS:
        raise InputError(f"--method {options['method']!r} is not a method. Use {', '.join(METHODS)}.")
    if options.get("measure") and name == "rtn":
        if options.get("method"):
            raise InputError(
                "--measure chooses widths for calibrated rounding. Use --method imatrix, gptq or autoround."
            )
        name = "imatrix"
    given = {key: options[key] for key in _FLAGS if options.get(key) is not None}
    flags = {key: f"--{key.replace('_', '-')}" for key in given}
    for key, value in given.items():
        least = 2 if key == "seq_len" else 1
        if key == "calibration":
            given[key] = str(value)
        elif not isinstance(value, int) or value < least:
            raise InputError(f"{flags[key]} {value} is not possible. Use a whole number of {least} or more.")
    notes = [f"{flags[key]} has no effect with --method {name}." for key in given if key not in _USED[name]]
    return replace(defaults, name=name, measure=bool(options.get("measure")), **given), notes
