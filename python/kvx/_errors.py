"""The package's exceptions."""


class Error(Exception):
    """The base of kvx's exceptions."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "kvx"  # as tracebacks should name it


class InvalidArgumentError(Error, ValueError):
    """An array, an option or a file is not what the call takes."""


class NotFoundError(Error):
    """There is no such device or file."""


class IncompatibleError(Error):
    """A library has another ABI, or no code for the device."""


class OutOfMemoryError(Error, MemoryError):
    """The pool is full. Nothing has changed."""


class InvalidStateError(Error, RuntimeError):
    """Calls came out of order."""


class DeviceError(Error, RuntimeError):
    """The driver reported a failure."""


class InternalError(Error, RuntimeError):
    """A fault in kvx itself."""


class CommandError(Error):
    """kvx-gen or kvx-tune refused its input, or failed. The message is the command's."""


class UnsupportedError(Error, NotImplementedError):
    """A model, or a way of using it, that kvx cannot serve."""
