"""What happens to a checkpointed call: `run` repairs it, and `explain` diagnoses it."""
