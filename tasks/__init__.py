"""Built-in SeqIO tasks."""
