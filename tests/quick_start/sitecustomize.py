"""Short processes that import torch spend much of their time in the garbage collector: at import and at exit."""

import atexit
import gc
import sys

gc.set_threshold(200_000)


@atexit.register
def spare_the_last_collection():
    if "triton" not in sys.modules:  # Its bindings would print what is frozen as leaks.
        gc.freeze()
