"""Telling the user's lines in a traceback from torch's and rematch's."""

import importlib.resources
import os
from traceback import FrameSummary, StackSummary

_TORCH, _REMATCH = (f"{importlib.resources.files(package)}{os.sep}" for package in ("torch", "rematch"))


def user_frames(frames: StackSummary) -> list[FrameSummary]:
    """Other libraries count as the user's, because the model is often theirs."""
    return [frame for frame in frames if not frame.filename.startswith((_TORCH, _REMATCH))]


def is_rematch(frame: FrameSummary) -> bool:
    return frame.filename.startswith(_REMATCH)
