"""What torchspill raises. Every message names the cause and the remedy."""


class TorchspillError(RuntimeError):
    """The base of torchspill's errors."""


class BudgetError(TorchspillError):
    """A budget cannot be read, or is too small for what was asked.

    ``least_budget`` is the number of bytes that would have done, where there is one.
    """

    # The message's cause, where an op's operands did not fit.
    _for_operands: str | None = None

    def __init__(self, message: str, least_budget: int | None = None) -> None:
        super().__init__(message)
        self.least_budget = least_budget


class SpillError(TorchspillError):
    """The disk tier could not write or read."""


class BuildError(TorchspillError):
    """A native op could not be built."""


class FormatError(TorchspillError):
    """A file is damaged, or is not what it should be."""


class MissingCheckpointError(FormatError, FileNotFoundError):
    """There is no checkpoint at the path, as on a first run."""


class SaveError(TorchspillError, OSError):
    """A checkpoint could not be written."""


class OptionError(TorchspillError, ValueError):
    """An argument has a value that torchspill does not know."""


class GroupSizeError(OptionError, AssertionError):
    """Code written for PaddlePaddle expects an AssertionError."""


class OperandError(TorchspillError, ValueError):
    """A tensor has the wrong shape, or is on the wrong device."""


class OperandTypeError(OperandError, TypeError):
    """An argument has the wrong type or dtype."""


class BudgetValueError(BudgetError, ValueError):
    """A budget that cannot be read."""


class StateError(TorchspillError, ValueError):
    """A StatefulTensor was asked for something that its state or payload forbids."""
