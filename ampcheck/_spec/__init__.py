"""Specs: from a YAML file to checked cases, and from a case to its input tensors."""
