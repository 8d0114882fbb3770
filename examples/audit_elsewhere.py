"""Audits removals from a model that scikit-learn trained. It loads no JAX."""

import copy

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

from fedjax_unlearn import audit

x, y = datasets.load_digits(return_X_y=True)
x, y = x / 16, (y >= 5).astype(int)
owner = np.array(["Ann"] * 40 + ["Bob"] * 15 + ["others"] * 1242 + ["test"] * 500)
trains, stays, test = owner != "test", owner == "others", owner == "test"
leaves = trains & ~stays

before = LogisticRegression(fit_intercept=False, tol=1e-8, max_iter=1000).fit(x[trains], y[trains])
retrained = copy.deepcopy(before).fit(x[stays], y[stays])


def moved(step: np.ndarray) -> LogisticRegression:
    model = copy.deepcopy(before)
    model.coef_ += step
    return model


def newton_step(gone: np.ndarray) -> LogisticRegression:
    """The removal of Guo et al., "Certified Data Removal from Machine Learning Models"."""
    p, rest = before.predict_proba(x)[:, 1], trains & ~gone
    hessian = x[rest].T * (p * (1 - p))[rest] @ x[rest] + np.eye(x.shape[1])
    return moved(np.linalg.solve(hessian, x[gone].T @ (p - y)[gone]))


def outputs(model: LogisticRegression, rows: np.ndarray) -> dict[str, np.ndarray]:
    models = {"model": model, "nothing": before, "retrained": retrained}
    return {"labels": y[rows]} | {key: one.predict_proba(x[rows]) for key, one in models.items()}


removals = {
    "Newton step": newton_step(leaves),
    "Newton step for Ann alone": newton_step(owner == "Ann"),
    "Noise": moved(np.random.default_rng(0).normal(0, 0.1, x.shape[1])),
}
verdicts = {}
for name, model in removals.items():
    result = audit.judge(
        **outputs(model, leaves),  # type: ignore[arg-type]
        clients=owner[leaves],
        held_out=outputs(model, test),
    )
    verdicts[name] = {client: own["verdict"] for client, own in result.per_client.items()}
    print(f"{name}: {verdicts[name]}")
