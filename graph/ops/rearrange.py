"""rearrange"""

__all__: list[str] = []
