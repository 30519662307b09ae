"""Short processes that import torch spend much of their time in the garbage collector: at import and at exit."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
