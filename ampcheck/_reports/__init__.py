"""Ways to show results. They read results and nothing else."""
