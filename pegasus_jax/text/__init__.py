"""Plain text: vocabulary, sentences and words. No JAX, no TensorFlow."""
