"""Errors that a user can mend. Each message names the file, node or option, and the cure."""


class NeuroHWError(Exception):
    """The root of every error that neuro-hw raises on purpose."""


class NetworkError(NeuroHWError):
    """A network file or graph is unreadable, inconsistent or ambiguous."""


class InputError(NeuroHWError):
    """An input, data file or option cannot be used as given."""


class OtherKindError(InputError):
    """A file is not damaged, but holds something else than what was looked for."""


class OutputError(NeuroHWError):
    """An output file could not be written. Any earlier file is still whole."""


class LimitError(NeuroHWError):
    """A job is past one of the stated limits."""


class UnsupportedError(NeuroHWError):
    """A backend or chip cannot carry a valid network."""


class NotInstalledError(NeuroHWError):
    """An optional package is missing. The message holds the command that installs it."""


class BackendError(NeuroHWError):
    """A backend failed while it was running."""
