"""The Transformer, its weights and its loss."""
