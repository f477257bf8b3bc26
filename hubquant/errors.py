"""Expected failures. Each message names its cause and its remedy."""


class HubquantError(Exception):
    """A failure that is not the input's fault, such as a lost network."""

    exit_status = 1


class InputError(HubquantError):
    """Bad usage or bad input."""

    exit_status = 2


class VerificationError(HubquantError):
    """An output folder is not what was written, or not what its source gives."""
