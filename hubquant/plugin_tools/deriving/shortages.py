"""Tells a lack of disk, memory or file handles from a fault of the family, whose refusal is cached."""

import errno

from hubquant.calibration.devices import is_out_of_memory
from hubquant.errors import NoRoomError

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE)


def raise_if_shortage(error: BaseException | None) -> None:
    """Raise the innermost cause of the error that is a shortage, if there is one.

    As a refusal, the shortage would stay in the cache after it has ended.
    """
    shortage = None
    while error:
        if _is_shortage(error):
            shortage = error
        error = error.__cause__ or error.__context__
    if shortage:
        raise shortage from None


def _is_shortage(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES
    return isinstance(error, MemoryError | NoRoomError) or (isinstance(error, Exception) and is_out_of_memory(error))
