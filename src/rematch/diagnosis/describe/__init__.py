"""The parts of a finding: names, lines of source, and the first op that differs."""
