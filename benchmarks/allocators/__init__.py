"""The parts of allocator.py: the loops, their race, and the replay of their allocations in C."""
