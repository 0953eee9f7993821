"""Runs a user's PyTorch script under watch. `capture` and `ranges` share this."""
