"""The reference: computes taps with transformers and forward hooks, so that the engine can be checked.

It shares no selection code with the engine, so that one mistake cannot appear on both sides.
"""

from vlmtap.verify.reference import Reference

__all__ = ["Reference"]
