"""Freeze, train and tune parts of a weight."""

from slicenn._core.errors import SliceError
from slicenn._core.pattern import pattern
from slicenn._core.region import Region, at

__all__ = ["Region", "SliceError", "at", "pattern"]
