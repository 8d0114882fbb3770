"""A real SuperLink and its SuperNodes, as processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

_HOST = "127.0.0.1"
_PROGRAMS = Path(sys.executable).parent


class Cluster(contextlib.ExitStack):
    """Starts a SuperLink, and at its exit stops all that it started.

    Args:
        folder: For Flower's own files and the processes' logs.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._port = _free_port()

    def __enter__(self) -> Self:
        self._start("link", "flower-superlink", "--host", _HOST, "--port", str(self._port))
        try:
            _wait_for(self._port, self._processes["link"])
        except BaseException:
            self.close()
            raise
        return self

    def start_node(self, name: str, **config: Any) -> None:
        """Starts a SuperNode with a name and any other node configuration."""
        addresses = "--superlink", f"{_HOST}:{self._port}", "--port", str(_free_port())
        given = "--node-config", _as_config(config | {"name": name})
        self._start(name, "flower-supernode", "--host", _HOST, *addresses, *given)

    def stop(self, name: str) -> None:
        """Stops a SuperNode, with the processes that it has started."""
        process = self._processes.pop(name, None)
        if process:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def run(self, app: Path, config: Mapping[str, Any], timeout: float | None = None) -> str:
        """Runs a Flower app to its end, and returns the server's log."""
        environment = self._environment("client")
        settings = f'[superlink.here]\naddress = "{_HOST}:{self._port}"\ninsecure = true\n'
        Path(environment["FLWR_HOME"], "config.toml").write_text(settings)
        words = "run", str(app), "here", "--stream", "--run-config", _as_config(config)
        return subprocess.run(
            [_PROGRAMS / "flwr", *words],
            env=environment,
            timeout=timeout,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout

    def _start(self, name: str, program: str, *args: str) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [_PROGRAMS / program, "--insecure", *args],
                env=self._environment(name),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self.stop, name)

    def _environment(self, name: str) -> dict[str, str]:
        home = self._folder / "flower" / name
        home.mkdir(parents=True, exist_ok=True)
        return dict(os.environ) | {
            "PATH": f"{_PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(home),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "OMP_NUM_THREADS": "1",
        }


def _as_config(config: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={json.dumps(value, default=str)}" for key, value in config.items())


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as server:
        return server.getsockname()[1]


def _wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection((_HOST, port)):
            return
        time.sleep(0.2)
    raise RuntimeError("The SuperLink ended as it started. Its log says why.")
