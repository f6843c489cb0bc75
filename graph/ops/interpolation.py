"""interpolation"""

__all__: list[str] = []
