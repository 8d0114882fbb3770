"""He's removal as one optax chain: FedRecovery's correction, then OGD, then noise.

He, "The Study of Orthogonal Gradient Descent in Unlearning Algorithms". The projection keeps the
correction from changing the outputs on some retained examples.
"""

import jax
import numpy as np
import optax

from fedjax_unlearn import federated, models, ogd, unlearning

rng = np.random.default_rng(0)
examples = {name: (rng.normal(size=(20, 40)), rng.normal(size=20)) for name in "abcde"}
model = models.as_model(models.MLP(1), models.ModelSpec((40,), 1, "regression"))
federation = federated.Federation(model, examples, client_optimizer=optax.sgd(0.02), batch_size=20)
state, history = federation.train(federation.init(seed=0), rounds=20)

residual = unlearning.fedrecovery_residual(federation, state, history, ["a"], scale=10)
tx = optax.chain(
    unlearning.correction(residual),
    ogd.project(capacity=20),
    unlearning.noise(1e-4, jax.random.key(0)),
)
spared = ogd.output_gradients(model.apply_fn, state.params, *examples["b"])
tx_state = ogd.protect(tx.init(state.params), spared)
updates, _ = tx.update(optax.tree.zeros_like(state.params), tx_state, state.params)
params = optax.apply_updates(state.params, updates)

moved = {}
for name in "ab":
    before, after = (model.apply_fn(one, examples[name][0]) for one in (state.params, params))
    moved[name] = float(abs(after - before).mean())
print(f"Outputs moved by {moved['a']:.3f} on the leaver, and {moved['b']:.3f} on those spared.")
