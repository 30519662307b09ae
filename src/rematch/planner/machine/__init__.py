"""The cards, their kernels, and the time that an op takes on each."""
