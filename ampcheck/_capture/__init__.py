"""Runs a PyTorch script, and writes the ops that it calls as specs."""
