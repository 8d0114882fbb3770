"""A `filelock.FileLock` that is also freed soon after its holder's host has died.

The operating system frees the lock of a process that dies. But NFSv3 frees a host's locks only when
that host boots again, which a deleted VM never does. The promise that another host can take a run
over rests on what this module adds to `filelock`: the holder keeps touching a heartbeat file beside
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
    """An exclusive lock, with a heartbeat file that names the holder.

    Args:
        path: The lock's file. The heartbeat has the same name, with the suffix `HEARTBEAT`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._heartbeat = path.with_suffix(HEARTBEAT)
        self._lock = filelock.FileLock(path, thread_local=False)
        self._name = f"{socket.gethostname()} {secrets.token_hex(8)}"
        self._is_named = False
        self._released = threading.Event()

    @property
    def is_ours(self) -> bool:
        """Whether this object has acquired the lock, and no other host has broken it since."""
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
        """Tries to take the lock, and returns whether that worked.

        Args:
            seconds: How long to wait for the lock to come free.
        """
        if self._has_expired():
            self._heartbeat.unlink(missing_ok=True)
            self._path.unlink(missing_ok=True)
        try:
            self._lock.acquire(timeout=seconds)
        except filelock.Timeout:
            return False
        # On a full disk the heartbeat cannot be written, but "purge" must still get the lock.
        with contextlib.suppress(OSError):
            self._heartbeat.unlink(missing_ok=True)
            self._heartbeat.write_text(f"{self._name}\n")
            self._is_named = True
        threading.Thread(target=self._beat, daemon=True).start()
        return True

    def require_ours(self) -> None:
        """Raises `InputError` if this holder was suspended or cut off, and so lost the lock."""
        if not self.is_ours:
            raise InputError(
                f"Another process has taken {self._path} over, because this one was silent for "
                f"{EXPIRY_SECONDS:g} seconds. Wait for it to end."
            )

    def release(self) -> None:
        """Gives the lock up, if it was acquired. This object cannot be used again."""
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
        """Whether a holder on another host has gone silent. A lock of this host never expires."""
        name, silence = self._holder()
        return silence > EXPIRY_SECONDS and name.split(" ")[0] not in ("", socket.gethostname())

    def _holder(self) -> tuple[str, float]:
        """The holder's name, or "" if that is half written, and the seconds since the last beat."""
        try:
            # Opening a file, unlike `stat`, makes NFS ask the server.
            with self._heartbeat.open(errors="replace") as stream:
                name, whole, _ = stream.read().partition("\n")
                return name if whole else "", time.time() - os.fstat(stream.fileno()).st_mtime
        except OSError:
            return "", 0.0
