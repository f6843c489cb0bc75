"""The compiler's passes. Each turns a trace into another that gives the same bits."""
