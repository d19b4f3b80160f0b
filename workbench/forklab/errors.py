"""One named error for each mistake that a user can make."""


class ForklabError(Exception):
    """The base of every error that a user can cause."""


class GraphError(ForklabError):
    """A graph, or a file that holds one, is malformed or unsupported."""


class ShapeError(GraphError):
    """Shapes do not fit together."""


class DTypeError(GraphError):
    """A data type is unknown, or wrong for its place."""


class KnobError(ForklabError):
    """A knob is unknown, or a value breaks its constraint."""


class PinError(KnobError):
    """A pin cannot be realised. `nearest` holds the closest values of `key` that can."""

    def __init__(self, message: str, rule: str = "", key: str = "", nearest: tuple[object, ...] = ()) -> None:
        super().__init__(message)
        self.rule, self.key, self.nearest = rule or message, key, nearest


class ScheduleError(KnobError):
    """Knob values that are each well formed break a rule together. The message is the rule."""


class EngineError(ForklabError):
    """No engine takes a kernel, or an engine, or a config for one, is unknown or malformed."""


class PolicyError(ForklabError):
    """A selection policy is unknown or malformed, or every policy declined."""


class ForklabWarning(UserWarning):
    """Something that was asked for was passed over, and the work went on without it."""


class TileError(ForklabError):
    """A tile program misuses the tile language."""


class TargetError(ForklabError):
    """A target is unknown."""


class CompileError(ForklabError):
    """A toolchain is missing, or it rejected a kernel."""


class DeviceError(ForklabError):
    """A device is missing, out of memory, or faulted."""


class ReportError(ForklabError):
    """A report's spec or data file is malformed, or reports do not belong together."""


class MeasureError(ForklabError):
    """A measurement's settings are wrong, or nothing could be measured."""


class BenchError(ForklabError):
    """A hipblaslt-bench command, or a file of them, is malformed or unsupported."""


class StoreError(ForklabError):
    """The store, or a golden file, is damaged or of a newer version."""


class OperatorError(ForklabError):
    """An operator, one of its parameters or a custom type is unknown or wrong, or no engine takes it."""
