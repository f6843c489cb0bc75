import weakref

from arena import Arena


class Cache:
    def __init__(self, arena):
        self.block = arena.adopt(1 << 20)
        arena.on_trim(self.drop)

    def drop(self):
        self.block = None


def test_trim_first_asks_for_cached_blocks():
    a = Arena()
    caches = Cache(a), Cache(a)
    assert a.trim() == 2 << 20
    assert [it.block for it in caches] == [None, None]


def test_a_hook_does_not_keep_its_object_alive():
    a = Arena()
    cache = weakref.ref(Cache(a))
    assert cache() is None
    assert a.trim() == 1 << 20
    assert not a._trim_hooks
