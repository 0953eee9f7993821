"""Runs a binary op on all 2³² pairs of 16-bit inputs."""
