"""From a `Program` to the values of a graph. The rules that it looks up are in `rules/`."""
