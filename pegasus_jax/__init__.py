"""PEGASUS in JAX."""
