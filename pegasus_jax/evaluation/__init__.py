"""Decoding a split, scoring it, and the report."""
