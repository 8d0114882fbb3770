"""A lock that ends with its process, or soon after its host.

The operating system frees the lock of a process that dies. NFSv3 frees those of a host only when
that host boots again, which a deleted VM never does. So the holder keeps touching a file beside
the lock, and another host breaks a lock whose heartbeat has stopped.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from pathlib import Path

import filelock

from fedjax_unlearn._internal.errors import InputError

EXPIRY_SECONDS = 300.0
"""Well above the minute for which NFS caches a file's times, and any usual skew of clocks."""

HEARTBEAT = ".heartbeat"
_BEAT_SECONDS = 20.0


class Lock:
    """An exclusive lock on `path`, whose heartbeat names the holder."""

    def __init__(self, path: Path) -> None:
        self._path, self._heartbeat = path, path.with_suffix(HEARTBEAT)
        self._lock = filelock.FileLock(path, thread_local=False)
        self._name = f"{socket.gethostname()} {secrets.token_hex(8)}"
        self._is_named = False
        self._released = threading.Event()

    @property
    def is_ours(self) -> bool:
        """Whether this object has acquired the lock, and no other has broken it since."""
        if not self._lock.is_locked:
            return False
        return not self._is_named or self._holder()[0] == self._name

    def is_taken(self) -> bool:
        """Whether a living process holds the lock."""
        try:
            with self._lock.acquire(timeout=0):
                return False
        except filelock.Timeout:
            return not self._has_expired()

    def acquire(self, seconds: float = 0) -> bool:
        """Takes the lock if it comes free within `seconds`, and says whether it did."""
        if self._has_expired():
            self._heartbeat.unlink(missing_ok=True)
            self._path.unlink(missing_ok=True)
        try:
            self._lock.acquire(timeout=seconds)
        except filelock.Timeout:
            return False
        with contextlib.suppress(OSError):  # On a full disk, one must still be able to delete.
            self._heartbeat.unlink(missing_ok=True)
            self._heartbeat.write_text(f"{self._name}\n")
            self._is_named = True
        threading.Thread(target=self._beat, daemon=True).start()
        return True

    def require_ours(self) -> None:
        """Stops a holder that was suspended, or cut off, for so long that it lost the lock."""
        if not self.is_ours:
            raise InputError(
                f"Another process has taken {self._path} over, because this one was silent for "
                f"{EXPIRY_SECONDS:g} seconds. Wait for it to end."
            )

    def release(self) -> None:
        """Gives the lock up, if it was acquired. The object is then spent."""
        self._released.set()
        if self.is_ours:
            with contextlib.suppress(OSError):
                self._heartbeat.unlink()
        self._lock.release()

    def _beat(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._heartbeat)

    def _has_expired(self) -> bool:
        """On the holder's own host, the operating system knows better than a heartbeat."""
        name, silence = self._holder()
        return silence > EXPIRY_SECONDS and name.split(" ")[0] not in ("", socket.gethostname())

    def _holder(self) -> tuple[str, float]:
        """The name in the heartbeat, if it is whole, and the seconds since the last beat."""
        try:
            # Opening a file, unlike `stat`, makes NFS ask the server.
            with self._heartbeat.open(errors="replace") as stream:
                name, whole, _ = stream.read().partition("\n")
                return name if whole else "", time.time() - os.fstat(stream.fileno()).st_mtime
        except OSError:
            return "", 0.0
