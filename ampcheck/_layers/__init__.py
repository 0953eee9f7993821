"""`compare_layers`: each module of a model, judged for its own error alone."""
