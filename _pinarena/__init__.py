"""The entry points, and the errors for an `arena` or a `graph` that is not pinarena's.

Other projects use those two import names too, so this code lies under a name that only we have.
"""
