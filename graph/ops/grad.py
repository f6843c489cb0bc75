"""grad"""

__all__: list[str] = []
