"""Hands points out to the places that run them: shares of this machine, or TPUs."""

import collections
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import TypeVar

from fedjax_unlearn._internal.errors import InputError
from launch import options, processes
from launch.processes import Supervisor
from launch.sweep import Point

Place = TypeVar("Place")


def drain(
    points: Sequence[Point],
    places: Sequence[Place],
    work_fn: Callable[[Place, Iterator[Point], Supervisor], None],
) -> int:
    """Saves the points, and calls `work_fn` in a thread for each place. Returns the exit status.

    A place that raises is reported and gets no more points; the others go on.
    """
    for point in points:
        point.save()
    waiting = collections.deque(points)

    def take(supervisor: Supervisor) -> Iterator[Point]:
        while not supervisor.stopping.is_set():
            try:
                yield waiting.popleft()
            except IndexError:
                return

    def work(place: Place, supervisor: Supervisor) -> bool:
        try:
            work_fn(place, take(supervisor), supervisor)
        except (InputError, OSError) as error:
            options.note(f"Error: {error}")
            return False
        return True

    with processes.supervised() as supervisor, futures.ThreadPoolExecutor(len(places)) as threads:
        jobs = [threads.submit(work, place, supervisor) for place in places]
        # Any thread may get a signal, but Python handles signals only when the main thread wakes.
        while futures.wait(jobs, timeout=0.05).not_done:
            pass
        sound = all(job.result() for job in jobs)
    unfinished = report(points)
    return supervisor.status or int(unfinished or not sound)


def report(points: Sequence[Point]) -> int:
    """Says whether these points are all finished, and returns 0 if so and 1 if not."""
    left = [point for point in points if not point.finished]
    if not left:
        return 0
    options.note(
        f"{len(left):,} of {len(points):,} points are not finished; their logs are under "
        f"{left[0].folder.parent}. The same command goes on from here."
    )
    return 1
