"""RTN: each weight goes to its nearest code. It needs no data."""

from hubquant.hooks import hookimpl
from hubquant.methods.base import Method


class Rtn(Method):
    name = "rtn"
    calibrated = False
    title = "Plain rounding (RTN)"


@hookimpl
def hubquant_methods() -> list[Method]:
    return [Rtn()]
