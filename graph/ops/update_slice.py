"""update_slice"""

__all__: list[str] = []
