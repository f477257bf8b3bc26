"""Expected failures. Each message names its cause and its remedy."""


class HubquantError(Exception):
    """A failure that is not the input's fault, such as a lost network."""

    exit_status = 1


class InputError(HubquantError):
    """Bad usage or bad input."""

    exit_status = 2


class VerificationError(HubquantError):
    """An output folder is not what was written, or not what its source gives."""


def not_finite(tensor: str) -> InputError:
    return InputError(
        f"{tensor} holds NaN or infinity. Download the source again; if that does not help, the model is damaged."
    )
