"""Greedy decoding, beam search and sampling: arrays in, arrays out."""
