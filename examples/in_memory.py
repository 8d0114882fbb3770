"""Trains, forgets a client, trains on, and compares with retraining. It writes no file."""

import jax.numpy as jnp
import numpy as np
import optax

from fedjax_unlearn import federated, unlearning

rng = np.random.default_rng(0)
inputs = {f"C{n}": rng.normal(size=(30, 5)) for n in range(60)}
examples = {name: (x, np.tanh(x @ rng.normal(1, 0.5, 5))) for name, x in inputs.items()}

model = federated.Model(
    init_fn=lambda key: {"w": jnp.zeros(5), "b": jnp.zeros(())},
    apply_fn=lambda params, x: jnp.tanh(x @ params["w"] + params["b"]),
    loss_fn=optax.huber_loss,
)
federation = federated.Federation(
    model,
    examples,
    client_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1)),
    server_optimizer=optax.chain(optax.add_decayed_weights(1e-3), optax.sgd(1.0, momentum=0.5)),
    batch_size=10,
)
state, history = federation.train(federation.init(seed=0), rounds=40)

removal = unlearning.forget(federation, state, history, ["C17"])
ours, _ = removal.federation.train(removal.state, rounds=5, history=removal.history)
print(removal.why)

retained = federation.without(["C17"])
nothing, _ = retained.train(state, rounds=5)
retrained, _ = retained.train(retained.init(seed=0), rounds=45)
a, b, goal = (model.apply_fn(one.params, inputs["C17"]) for one in (ours, nothing, retrained))
distance_ratio = float(jnp.linalg.norm(a - goal) / jnp.linalg.norm(b - goal))
print(f"Distance ratio: {distance_ratio:.2f}, where 0 is retraining and 1 is doing nothing.")
