"""The same taps taken from transformers with forward hooks, to judge the engine by.

Nothing here shares selection code with the engine: a mistake made once cannot hide on both sides.
"""

from vlmtap.verify.reference import Reference

__all__ = ["Reference"]
