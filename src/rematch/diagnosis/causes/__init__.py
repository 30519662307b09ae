"""One file for each cause id: how it is recognised, and its words. `table.py` says which are tried when."""
