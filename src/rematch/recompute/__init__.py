"""One checkpointed call: its forward, its recomputations, and their comparison."""
