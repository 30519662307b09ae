"""`rematch run --memory`: stay within a budget, and recompute only what that requires.

The four rungs, each taken only as far as needed:

1. Keep a call's saved tensors while there is room (`room.py`, `holding.py`). `forecast.py` says how much there is.
2. Recompute, as the script does. A script without checkpointing gets some (`added.py`).
3. Take a large cross-entropy in pieces (`loss.py`).
4. Move the regions' inputs to main memory (`holding.py`).

`keeper.py` installs all of them, and `agreement.py` has ranks decide alike where a recomputation communicates.
"""
