"""Whose code has led to a call."""

from __future__ import annotations

import inspect
import traceback


def calling_modules() -> set[str]:
    """The modules of this thread's calls that are under way."""
    frames = traceback.walk_stack(inspect.currentframe())
    return {str(frame.f_globals.get("__name__")) for frame, _ in frames} - {__name__}
