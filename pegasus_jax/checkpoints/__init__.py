"""Orbax checkpoints that are whole by themselves."""
