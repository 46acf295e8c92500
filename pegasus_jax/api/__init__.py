"""What a command does, and the function by which Python does it. Each module imports quickly."""
