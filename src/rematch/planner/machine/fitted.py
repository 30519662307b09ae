"""The time model's fitted constants, and its errors. `benchmarks/plan_fit.py` works them all out."""

from typing import NamedTuple


class Fit(NamedTuple):
    products: float  # the share of a card's measured rate that matrix products keep up in training
    throttled_products: float  # the same on a card that throttles
    # Bytes/s for each processor in kernels that broadcast, convert or reduce. They read one element at a time,
    # so on a card with fast memory they are bound by its latency.
    irregular: float
    unhidden: float  # the share of a transfer that is lost although computation runs beside it
    host_op_seconds: float  # Python's and the dispatcher's time for one op


FIT = Fit(products=0.94, throttled_products=0.82, irregular=6.7e9, unhidden=0.75, host_op_seconds=22.5e-6)
SPEED_ERROR = 0.15  # the most by which a published speed lies off a fit that left its source out
INDISTINCT = 0.035  # the largest error in the ratio between the speeds of two settings of one job
