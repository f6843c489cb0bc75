"""Binds a trace to memory, and assembles it for the interpreter in C."""
