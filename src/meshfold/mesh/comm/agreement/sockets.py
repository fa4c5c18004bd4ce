"""Unix sockets between ranks that share a host, for the message before each collective.

gloo receives on a helper thread, which spins while its own process is sending. When the ranks use all cores, that often
costs a message one of the scheduler's time slices, which are milliseconds. A rank reads these sockets itself.
"""

import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import torch.distributed as dist

_PATH_BYTES = 108  # Linux binds none that is longer.
_RANK_BYTES = 4

GatherAll = Callable[[bytes], list[bytes]]  # gives each rank's message, which has one size on all


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)  # A message arrives whole, whatever its length.


class Sockets:
    """One rank's connection to each other rank."""

    def __init__(self) -> None:
        self._of_rank: dict[int, socket.socket] = {}

    def connect(self, rank: int, size: int, gather_all: GatherAll) -> bool:
        """Whether every rank has reached every other. All must call this together, and all get the same answer."""
        with ExitStack() as cleanup:
            path, is_connected = b"", False
            with suppress(OSError, AttributeError):  # Not every system has such sockets.
                # Only this user can enter the folder, and nothing listens once the ranks have met.
                folder = cleanup.enter_context(tempfile.TemporaryDirectory())
                listener = cleanup.enter_context(_new_socket())
                listener.bind(os.path.join(folder, "socket"))
                listener.listen(size)
                path = os.fsencode(listener.getsockname())
            paths = gather_all(path.ljust(_PATH_BYTES, b"\0"))
            with suppress(OSError):  # A path on another host leads nowhere.
                for other in range(rank if path else 0):
                    self._of_rank[other] = _new_socket()
                    self._of_rank[other].connect(paths[other].rstrip(b"\0"))
                    self._of_rank[other].send(rank.to_bytes(_RANK_BYTES))
                is_connected = bool(path)
            if not all(each[0] for each in gather_all(bytes([is_connected]))):
                self.close()
                return False
            for _ in range(rank + 1, size):
                connection, _ = listener.accept()
                self._of_rank[int.from_bytes(connection.recv(_RANK_BYTES))] = connection
            return True

    def exchange(self, messages: Sequence[bytes], buffers: Sequence[memoryview], seconds: float | None) -> None:
        """Send each other rank its message, and read each one's into its buffer."""
        try:
            for other, connection in self._of_rank.items():
                connection.settimeout(seconds)
                os.write(connection.fileno(), messages[other])  # Unlike `send`, this counts in /proc/PID/io.
            for other, connection in self._of_rank.items():
                if not connection.recv_into(buffers[other]):
                    raise ConnectionResetError("Connection closed by peer")
        except BaseException as error:
            # The next exchange would take the messages that this one has left unread for its own.
            for connection in self._of_rank.values():
                connection.shutdown(socket.SHUT_RDWR)
            if isinstance(error, OSError):
                raise dist.DistNetworkError(f"No message from rank {other} of the process group: {error}") from error
            raise

    def close(self) -> None:
        while self._of_rank:
            self._of_rank.popitem()[1].close()
