"""Round to nearest (RTN): each weight gets its nearest code. It needs no data, so the shard writer does it."""

from hubquant.calibration.method import RTN, Method
from hubquant.hooks import hookimpl


class Rtn(Method):
    """Plain rounding, without a calibration."""

    name = RTN
    calibrated = False
    title = "Plain rounding (RTN)"


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Rtn()]
