"""Optimizer, step and loop. Importing this package loads nothing."""
