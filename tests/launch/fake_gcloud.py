"""Stands in for `gcloud compute tpus tpu-vm`, with its TPUs as files in the folder $CLOUD.

`NAME.tpu` holds a state. `ssh` runs its command here, once for each of two hosts. The files
`preempt`, `drop`, `no_capacity`, `late_host`, `list_fails` and `delete_fails` each make one such
event happen.
"""

import fcntl
import json
import os
import subprocess
import sys
import time
from pathlib import Path


def happens(cloud, event):
    if found := (cloud / event).exists():
        (cloud / event).unlink()
    return found


def ssh(cloud, tpu, command):
    if happens(cloud, "late_host"):
        return 255
    hosts = [
        # As on a real pod, the host that prints need not be the first.
        subprocess.Popen(
            ["bash", "-c", command],
            cwd=cloud,
            env=os.environ | {"HOSTNAME": f"{tpu.stem}-w-{index}", "RANK": str(1 - index)},
        )
        for index in range(2)
    ]
    if "launch point" in command and any((cloud / one).exists() for one in ("preempt", "drop")):
        while len(list(Path(os.environ["CALLS"]).glob("*.json"))) < 2:
            time.sleep(0.01)
        if happens(cloud, "drop"):
            return 255
        happens(cloud, "preempt")
        tpu.write_text("PREEMPTED")
        for host in hosts:
            host.terminate()
    return max(abs(host.wait()) for host in hosts)


def main():
    cloud, words = Path(os.environ["CLOUD"]), sys.argv[1:]
    with (cloud / "log").open("a", buffering=1) as log:
        # One request at a time, or `list` would read a TPU that is half made or just deleted.
        if words[3] != "ssh":
            fcntl.flock(log, fcntl.LOCK_EX)
        log.write(json.dumps(words) + "\n")
        serve(cloud, words)


def serve(cloud, words):
    assert words[:3] == ["compute", "tpus", "tpu-vm"]
    verb, tpu = words[3], cloud / f"{words[4]}.tpu"
    if any(cloud.glob("*.tpu")) and happens(cloud, f"{verb}_fails"):
        sys.exit("UNAVAILABLE")
    if verb == "list":
        nodes = [{"name": f"p/nodes/{t.stem}", "state": t.read_text()} for t in cloud.glob("*.tpu")]
        print(json.dumps(nodes))
    elif verb == "create":
        if tpu.exists() or "--accelerator-type=wrong" in words:
            sys.exit("INVALID_ARGUMENT")
        if not (cloud / "preempt").exists() and happens(cloud, "no_capacity"):
            sys.exit("There is no more capacity in the zone")
        tpu.write_text("READY")
    elif verb == "delete":
        tpu.unlink()
    else:
        assert verb == "ssh" and "--worker=all" in words and tpu.read_text() == "READY"
        (command,) = (word[10:] for word in words if word.startswith("--command="))
        sys.exit(ssh(cloud, tpu, command))


if __name__ == "__main__":
    main()
