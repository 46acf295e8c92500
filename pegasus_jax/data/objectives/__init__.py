"""Pre-training objectives: from documents to ids, in plain Python and NumPy."""
