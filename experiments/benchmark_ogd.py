"""What OGD's two bases cost, and how accurate they are.

    python -m experiments.benchmark_ogd --data_dir=MNIST --part=speed

Each part runs in a process of its own, so that its peak memory is its own.
"""

import functools
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from jax.flatten_util import ravel_pytree

from experiments.continual.tasks import Examples, Params, apply_mlp, init_mlp, load_mnist
from fedjax_unlearn import ogd

LARGE_WIDTHS = (784, 4620, 4620, 10)
Figures = dict[str, Any]


def _seconds(fn: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(fn()), time.perf_counter() - start


def _median_milliseconds(fns: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Times the rivals in turns, so that a busy moment slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in fns}
    for _ in range(8):
        for name, fn in fns.items():
            # NumPy's threads spin for a while after a call, and would slow the next rival.
            time.sleep(0.2)
            times[name] += [_seconds(fn)[1] for _ in range(13)][3:]
    return {name: 1e3 * float(np.median(values)) for name, values in times.items()}


def _megabytes(state: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state)) / 1e6


def _random_update(params: Params) -> Params:
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape, np.float32)), params)


def speed(data: Examples, num_directions: int = 800) -> Figures:
    """One projection on the paper's MLP: NumPy, the stored basis and the unstored one."""
    params, examples = init_mlp(jax.random.key(0)), data.take(slice(num_directions))
    transforms = {
        "stored": ogd.project(num_directions),
        "unstored": ogd.project_examples(apply_mlp, num_directions),
    }
    update, states, figures = _random_update(params), {}, {}
    fns: dict[str, Callable[[], Any]] = {}

    def build(tx: optax.GradientTransformation) -> optax.OptState:
        state = tx.init(params)
        return ogd.protect_examples(state, params, examples, examples.labels, apply_fn=apply_mlp)

    for name, tx in transforms.items():
        states[name], figures[f"{name}_build_seconds"] = _seconds(functools.partial(build, tx))
        project = jax.jit(lambda update, state, tx=tx: tx.update(update, state)[0])
        fns[name] = functools.partial(project, update, states[name])
        figures[f"{name}_megabytes"] = _megabytes(states[name])
        figures[f"{name}_rank"] = int(ogd.info(states[name]).rank)

    leaves = jax.tree.leaves(states["stored"].basis)
    basis = np.concatenate([np.reshape(x, (num_directions, -1)) for x in leaves], axis=1)
    flat = np.array(ravel_pytree(update)[0])
    fns["numpy"] = lambda: flat - (basis @ flat) @ basis
    stored, unstored = (np.asarray(ravel_pytree(fns[name]())[0]) for name in transforms)
    times = _median_milliseconds(fns)
    wide = basis.astype(np.float64)
    return figures | {
        **{f"{name}_milliseconds": value for name, value in times.items()},
        "stored_over_numpy": times["stored"] / times["numpy"],
        "unstored_times_faster": times["stored"] / times["unstored"],
        "unstored_times_smaller": figures["stored_megabytes"] / figures["unstored_megabytes"],
        "largest_difference": np.abs(stored - unstored).max(),
        "orthonormality_error": np.abs(wide @ wide.T - np.eye(num_directions)).max(),
    }


def _apply_rescaled(params: Params, examples: Examples) -> jax.Array:
    """The MLP with its weights rescaled before use, which rules out every shortcut."""
    return apply_mlp(jax.tree.map(lambda x: 0.9 * x, params), examples)


def large(data: Examples, apply_fn: Callable = apply_mlp, num_directions: int = 200) -> Figures:
    """Peak memory of the whole process, protecting a model of 25 million parameters."""
    params, examples = init_mlp(jax.random.key(0), LARGE_WIDTHS), data.take(slice(num_directions))
    tx = ogd.project_examples(apply_fn, num_directions)
    state, build_seconds = _seconds(
        lambda: ogd.protect_examples(tx.init(params), params, examples, examples.labels)
    )
    update = _random_update(params)
    projected, _ = jax.block_until_ready(tx.update(update, state))
    _, seconds = _seconds(lambda: tx.update(update, state)[0])

    @jax.jit
    def movement(params: Params, direction: Params) -> jax.Array:
        _, change = jax.jvp(lambda p: apply_fn(p, examples), (params,), (direction,))
        return jnp.linalg.norm(change[jnp.arange(num_directions), examples.labels])

    size = sum(leaf.size for leaf in jax.tree.leaves(params))
    left = float(movement(params, projected) / movement(params, update))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "parameters": size,
        "rank": int(ogd.info(state).rank),
        "stored_would_take_gigabytes": 4 * size * num_directions / 1e9,
        "state_megabytes": _megabytes(state),
        "peak_gigabytes": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "build_seconds": build_seconds,
        "projection_seconds": seconds,
        "share_of_output_movement_left": left,
    }


def conditioning(num_directions: int = 50, size: int = 10_000, num_trials: int = 5) -> Figures:
    """The worst errors against float64, over the update's norm, by condition number.

    The update has as much norm inside the span as outside it. `difference` is the distance
    from the exact projection, and `overlap` the most that is left along an offered direction.
    """
    transforms = {
        "stored": (ogd.project(num_directions), lambda w, x: x @ w),
        "unstored": (None, lambda w, x: x @ w),
        "unstored_replayed": (None, lambda w, x: (x * w).sum(1)),
    }
    figures: Figures = {name: {} for name in transforms}
    for digits, trial in np.ndindex(7, num_trials):
        rng = np.random.default_rng([digits, trial])
        left, right = (
            np.linalg.qr(rng.normal(size=(n, num_directions)))[0] for n in (num_directions, size)
        )
        rows = np.float32(left * np.logspace(0, -digits, num_directions) @ right.T)
        units = np.float64(rows) / np.linalg.norm(rows, axis=1, keepdims=True)
        update = right @ rng.normal(size=num_directions) / np.sqrt(num_directions)
        update = np.float32(update + rng.normal(size=size) / np.sqrt(size))
        exact = update - units.T @ np.linalg.lstsq(units.T, update, rcond=1e-12)[0]
        for name, (tx, apply_fn) in transforms.items():
            tx = tx or ogd.project_examples(apply_fn, num_directions)
            state = ogd.protect_examples(tx.init(update), update, rows, apply_fn=apply_fn)
            actual = np.float64(tx.update(update, state)[0])
            errors = {
                "difference": np.linalg.norm(actual - exact),
                "overlap": np.abs(units @ actual).max(),
            }
            worst = figures[name].setdefault(f"1e{digits}", {})
            for key, error in errors.items():
                worst[key] = max(worst.get(key, 0), error / np.linalg.norm(update))
    return figures


def _rounded(value: Any) -> Any:
    return value if isinstance(value, int) else float(f"{value:.3g}")


def main(argv: list[str]) -> None:
    """Runs one part, prints its figures, and puts them in the results file."""
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    options = flags.FLAGS
    _, data = load_mnist(Path(options.data_dir))
    figures = {
        "speed": lambda: speed(data),
        "large": lambda: large(data),
        "large_replayed": lambda: large(data, _apply_rescaled),
        "conditioning": conditioning,
    }[options.part]()
    figures = {"jax": jax.__version__} | jax.tree.map(_rounded, figures)
    print(json.dumps(figures, indent=2))
    if options.results:
        path = Path(options.results)
        results = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(results | {options.part: figures}, indent=2) + "\n")


if __name__ == "__main__":
    flags.DEFINE_string("data_dir", None, "The folder of MNIST's four files.", required=True)
    flags.DEFINE_enum(
        "part", "speed", ["speed", "large", "large_replayed", "conditioning"], "What to measure."
    )
    flags.DEFINE_string("results", None, "A JSON file to keep the figures in.")
    app.run(main)
