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
    """A pin cannot be realised."""


class ScheduleError(KnobError):
    """Knob values that are each well formed break a rule together. The message is the rule."""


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
