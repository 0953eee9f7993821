"""The parts of the pytest plugin, each loaded only if an option asks for it."""
