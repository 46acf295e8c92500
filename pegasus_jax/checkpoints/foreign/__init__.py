"""Transformers' format and the released TensorFlow one. Nothing here imports PyTorch."""
