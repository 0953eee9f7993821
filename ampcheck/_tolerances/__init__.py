"""How loose a test suite's own closeness assertions are."""
