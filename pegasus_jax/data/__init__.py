"""From files or TFDS to packed batches. Importing this package loads nothing."""
