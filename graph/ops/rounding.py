"""rounding"""

__all__: list[str] = []
