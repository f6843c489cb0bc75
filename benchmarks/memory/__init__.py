"""What the passes that save memory gain, and what they cost in time."""
