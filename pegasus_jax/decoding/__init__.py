"""Greedy and beam decoding: arrays in, arrays out."""
