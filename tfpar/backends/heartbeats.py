"""Signs of life for Horovod, whose own errors do not say which worker is missing."""

import atexit
import concurrent.futures
import contextlib
import os
import socket
import threading
import urllib.error
import urllib.request
from collections.abc import Callable

_BEAT_SECONDS = 1


def repeat(beat: Callable[[], None], seconds: float = _BEAT_SECONDS) -> None:
    """Calls `beat` on a thread until the program ends."""
    ended = threading.Event()

    def loop() -> None:
        while True:
            beat()
            if ended.wait(seconds):
                return

    thread = threading.Thread(target=loop, daemon=True, name="tfpar-heartbeat")
    thread.start()
    atexit.register(thread.join, 2)
    atexit.register(ended.set)  # runs first


class RendezvousBoard:
    """Each worker keeps a counter going on horovodrun's rendezvous server."""

    def __init__(self, rank: int, size: int) -> None:
        self._server = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        self._url = f"http://{self._server}:{os.environ['HOROVOD_GLOO_RENDEZVOUS_PORT']}/tfpar/"
        self._rank, self._size, self._beats = rank, size, 0
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        repeat(self._beat)

    def await_all(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                if all(self._read_all()):
                    return
            threading.Event().wait(0.05 + 0.002 * self._size)

    def silent(self) -> dict[int, str | None]:
        """The ranks whose counter stands still, with their hosts. One that is cut off finds only itself."""
        try:
            before = self._read_all()
            threading.Event().wait(2.5 * _BEAT_SECONDS)
            after = self._read_all()
        except OSError:
            return {self._rank: socket.gethostname()}
        return {rank: now and now.split()[0] for rank, now in enumerate(after) if now == before[rank]}

    def _beat(self) -> None:
        self._beats += 1
        text = f"{os.environ.get('HOROVOD_HOSTNAME') or socket.gethostname()} {self._beats}"
        with contextlib.suppress(OSError):
            self._opener.open(
                urllib.request.Request(f"{self._url}{self._rank}", text.encode(), method="PUT"), timeout=2
            ).close()

    def _read_all(self) -> list[str | None]:
        def read(rank: int) -> str | None:
            try:
                with self._opener.open(f"{self._url}{rank}", timeout=2) as answer:
                    return answer.read().decode()
            except urllib.error.HTTPError:  # it has never written
                return None

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return list(pool.map(read, range(self._size)))
