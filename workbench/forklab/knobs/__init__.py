"""The one `Knob` type, the schedule grammar, the built-in knobs and the text form of pins."""

from forklab.knobs.knob import Choices, Knob, KnobValue

__all__ = ["Choices", "Knob", "KnobValue"]
