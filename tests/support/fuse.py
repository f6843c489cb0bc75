"""Picks the one place, among many, at which an injected fault happens."""


class Fuse:
    """Blows at the n-th `tick` after `left` is set to n."""

    left = -1

    def tick(self):
        self.left -= 1
        return self.left == -1
