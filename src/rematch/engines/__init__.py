"""One file for each way in which a program can checkpoint. `base.py` says what an engine owes a policy."""
