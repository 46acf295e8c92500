"""Planning a job with the TPU compiler, and running it on a pod."""
