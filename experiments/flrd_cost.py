"""What a round costs under each selector, as a multiple of a plain round.

    python -m experiments.flrd_cost --workload=w1

The methods take turns in one process, so that they meet the same machine.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags

from fedjax_unlearn import federated, models
from fedjax_unlearn.selection.registry import build_selector

METHODS = ("none", "flrd", "flrd_published")
_NUM_VALIDATION = 500


def workload(name: str, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
    """The clients' sizes, and the options of `fed_avg`."""
    if name == "w1":
        return np.full(100, 600), {"batch_size": 20}
    sizes = rng.lognormal(np.log(30), 1, 1000).clip(5, 600).astype(int)
    return sizes, {"batch_size": 10, "clients_per_round": 100}


def seconds_per_round(
    name: str, methods: list[str], repeats: int, clock_fn: Callable[[], float]
) -> dict[str, float]:
    """Each method's median time for a round of an MLP 784-100-100-10, once it is compiled."""
    rng = np.random.default_rng(0)

    def examples(size: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.random((size, 784), np.float32), rng.integers(10, size=size)

    sizes, options = workload(name, rng)
    clients = jax.device_put(federated.pack_clients(dict(enumerate(map(examples, sizes)))))
    validation = examples(_NUM_VALIDATION)
    spec = models.ModelSpec((784,), 10, "classification")
    model = models.as_model(models.MLP(10, (100, 100)), spec)

    def timer(method: str) -> Callable[[], float]:
        selector = build_selector(method, validation=validation)
        algorithm = federated.fed_avg(
            model, client_optimizer=optax.sgd(0.05), selector=selector, **options
        )
        # Donation spares a copy of every client's selector in each round.
        step, data = jax.jit(algorithm.step, donate_argnums=0), selector and selector.data
        state, data = jax.jit(algorithm.init)(0, clients), jax.device_put(data)

        def one_round() -> float:
            nonlocal state
            start = clock_fn()
            state, _ = jax.block_until_ready(step(state, clients, data))
            return clock_fn() - start

        return one_round

    timers = [timer(method) for method in methods]
    times = [[one_round() for one_round in timers] for _ in range(1 + repeats)]
    return dict(zip(methods, np.median(times[1:], axis=0).round(4).tolist(), strict=True))


def main(argv: list[str]) -> None:
    """Times one workload, prints the ratios, and puts the seconds in the results file."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    options, path = flags.FLAGS, Path(flags.FLAGS.results)
    methods = list(dict.fromkeys(["none", *options.methods]))
    clock_fn = time.process_time if options.cpu_time else time.perf_counter
    seconds = seconds_per_round(options.workload, methods, options.repeats, clock_fn)
    for method, value in seconds.items():
        print(f"{method:16} {value:7.3f} s {value / seconds['none']:5.2f}x")
    results = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(results | {options.workload: seconds}, indent=2) + "\n")


if __name__ == "__main__":
    flags.DEFINE_enum("workload", "w1", ["w1", "w2"], "Equal clients, or a sample of ragged ones.")
    flags.DEFINE_list("methods", list(METHODS), "Values of --selection.")
    flags.DEFINE_integer("repeats", 5, "Rounds to time.", lower_bound=1)
    flags.DEFINE_bool("cpu_time", False, "Count CPU time, which suits one core of a busy machine.")
    flags.DEFINE_string("results", "experiments/results/flrd_cost.json", "Seconds, by workload.")
    app.run(main)
