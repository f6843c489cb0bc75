"""The parts of bfloat16.py, one file each."""
