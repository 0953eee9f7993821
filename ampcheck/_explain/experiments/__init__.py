"""Each experiment takes the shared runs, and returns its evidence in words, or None."""
