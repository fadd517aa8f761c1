"""Abreast's exceptions. Each has the exit status that the `abreast` command would return."""

import signal
import sys


class Error(Exception):
    """An internal error of Abreast, and the base class of the others."""

    status = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class InputError(Error, ValueError):
    """The options, the model or the data cannot be used."""

    status = 2


class OutOfMemoryError(Error):
    """The model does not fit in the devices' memory."""

    status = 3


class DeviceError(Error):
    """Devices or hosts were lost beyond recovery."""

    status = 4


class NotFiniteError(Error):
    """The loss is not finite."""

    status = 5


class UserCodeError(Error):
    """Your code failed in a worker. The message has the device and the traceback."""

    status = 6


def from_engine(status: int, message: bytes, hint: bytes) -> Error:
    kind = next((kind for kind in Error.__subclasses__() if kind.status == status), Error)
    return kind(message.decode(errors="replace"), hint.decode(errors="replace"))


def for_engine(error: BaseException) -> tuple[int, str, str] | None:
    """Returns an error's status, message and hint, or None if it comes from the user's code."""
    torch = sys.modules["torch"]
    if isinstance(error, Error):
        return error.status, error.message, error.hint
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return OutOfMemoryError.status, str(error).partition("\n")[0] or "out of memory", ""
    if isinstance(error, torch.AcceleratorError):
        return Error.status, str(error), ""
    return None


def interruption(number: int, message: str) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt(message)
    print(message, file=sys.stderr)
    return SystemExit(128 + number)
