"""The two files of `ampcheck compare --batch`: the pairs to judge, and their verdicts."""
