"""Each experiment takes a Lab, and returns its evidence in words, or None."""
