"""Memory and time for any choice of checkpointing, worked out from one recorded step."""
