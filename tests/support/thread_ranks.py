"""Ranks that are threads. As under MPI, a message moves only while its receiver polls or waits."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue

from graph.distributed.communicators import Communicator, Transfer

_PATIENCE = 30  # seconds, after which a wait counts as a deadlock


class Threads(Communicator):
    """`log` has the length and the dtype of each transfer. If `lag` is set, a transfer arrives
    after that many polls have failed, so that what they achieve is no matter of luck."""

    lag = None

    def __init__(self, rank, board, barrier, mail):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier
        self._mail, self.log, self.in_flight = mail, [], 0

    def all_gather(self, item):
        self._board[self.rank] = item
        self._barrier.wait()
        items = [*self._board]
        self._barrier.wait()
        return items

    def _broadcast(self, array):
        array[...] = self.all_gather(array.copy())[0]

    def all_to_all(self, sent, received):
        self.log.append((sum(map(len, sent)), sent[0].dtype.name))
        copies, missing = [it.copy() for it in sent], self._messages(received)
        self.in_flight += len(missing)
        for array, rank in self._messages(copies):
            self._mail[self.rank][rank].put(array)

        def receive(waits):
            while missing:
                (array, rank), box = missing[-1], self._mail[missing[-1][1]][self.rank]
                try:
                    message = box.get(waits, _PATIENCE)
                except Empty:
                    assert not waits, f"rank {self.rank} waits in vain for rank {rank}"
                    return False
                if message is None:
                    raise threading.BrokenBarrierError
                assert (message.shape, message.dtype) == (array.shape, array.dtype)
                array[...], self.in_flight = message, self.in_flight - 1
                missing.pop()
            assert all(now.tobytes() == then.tobytes() for now, then in zip(sent, copies))
            return True

        def test():
            return receive(False) if self.lag is None else next(polls) >= self.lag and receive(True)

        polls = itertools.count()
        return Transfer(test, lambda: receive(True))


def on_ranks(size, function):
    """What `function(comm)` gives on each rank. Rank 0 is this thread, and so can get a Ctrl-C."""
    mail = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
    board, barrier = [None] * size, threading.Barrier(size, timeout=_PATIENCE)
    errors = []

    def on_rank(rank):
        try:
            return function(Threads(rank, board, barrier, mail))
        except BaseException as error:
            errors.append(error)
            barrier.abort()
            for box in mail[rank] * 2:
                box.put(None)

    with ThreadPoolExecutor(size) as pool:
        others = pool.map(on_rank, range(1, size))
        results = [on_rank(0), *others]
    if errors:
        raise errors[0]
    assert all(box.empty() for row in mail for box in row)
    return results
