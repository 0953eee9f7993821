"""Plans the checks, runs them and collects the results."""
