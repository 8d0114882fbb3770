"""The decoders against float64 references, and their weights in and out."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load
from scipy import special

from fedjax_unlearn._internal import hub, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.models.language import checkpoints, head, next_token
from fedjax_unlearn.models.language.transformers import Decoder

TOKENS = np.array([3, 7, 7, 1, 12, 5])


def attend(q, k, v):
    """Each is `[heads, length, width]`."""
    scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1]) + np.triu(np.full((6, 6), -np.inf), 1)
    return (special.softmax(scores, -1) @ v).swapaxes(0, 1).reshape(6, -1)


def gpt2(w):
    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"h.0.{name}.weight"] + w[f"h.0.{name}.bias"]

    x = np.float64(w["wte.weight"][TOKENS]) + w["wpe.weight"][:6]
    parts = linear(norm(x, "h.0.ln_1"), "attn.c_attn").reshape(6, 3, 2, 4).transpose(1, 2, 0, 3)
    x += linear(attend(*parts), "attn.c_proj")
    y = linear(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x += linear(y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), "mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def llama(w):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * w[f"model.{name}.weight"]

    def linear(x, name):
        return x @ w[f"model.layers.0.{name}_proj.weight"].T

    def rotate(x):  # A head of two numbers is one complex one, which turns by its position.
        z = (x[..., 0] + 1j * x[..., 1]) * np.exp(1j * np.arange(6))
        return np.stack([z.real, z.imag], -1)

    x = np.float64(w["model.embed_tokens.weight"][TOKENS])
    y = norm(x, "layers.0.input_layernorm")
    q, k, v = (linear(y, f"self_attn.{part}").reshape(6, -1, 2).swapaxes(0, 1) for part in "qkv")
    x += linear(attend(rotate(q), rotate(k).repeat(2, 0), v.repeat(2, 0)), "self_attn.o")
    y = norm(x, "layers.0.post_attention_layernorm")
    gate = linear(y, "mlp.gate")
    x += linear(gate * special.expit(gate) * linear(y, "mlp.up"), "mlp.down")
    return norm(x, "norm") @ w["lm_head.weight"].T


def opened(name, rank=2):
    source = hub.pin(str(name))
    decoder = Decoder(checkpoints.architecture(source), rank)
    return source, decoder, checkpoints.with_base(next_token.as_model(decoder), source)


@pytest.mark.parametrize("reference", [gpt2, llama])
def test_logits_are_those_of_the_weights_with_the_exported_adapters_merged(tiny, reference):
    folder, weights = tiny(reference.__name__)
    source, decoder, model = opened(folder)
    rng, like = np.random.default_rng(0), jax.eval_shape(model.init_fn, jax.random.key(0))
    adapters = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), like)
    files = checkpoints.adapter_files(decoder, source, trees.flatten(adapters))
    tensors, config = (
        load(files["adapter_model.safetensors"]),
        json.loads(files["adapter_config.json"]),
    )
    for key in (key for key in tensors if "lora_A" in key):
        change = tensors[key.replace("lora_A", "lora_B")] @ tensors[key] * config["lora_alpha"] / 2
        name = key.removeprefix("base_model.model.").removeprefix("transformer.")
        weights[name.replace("lora_A.", "")] += change.T if config["fan_in_fan_out"] else change
    params, logits_fn = model.whole(adapters), jax.jit(next_token.logits, static_argnums=0)
    np.testing.assert_allclose(
        logits_fn(decoder, params, TOKENS[None])[0], reference(weights), atol=1e-4
    )

    # With the cache, each token is the one that a whole pass finds likeliest.
    tokens = [3, 7, *next_token.generate(decoder, params, [3, 7], 100, ())]
    assert len(tokens) == 17
    assert (
        logits_fn(decoder, params, np.array([tokens[:-1]]))[0, 1:].argmax(1).tolist() == tokens[2:]
    )
    assert next_token.generate(decoder, params, [3, 7], 100, tokens[2:3]) == []


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_frozen_head_gives_the_scores_and_slopes_of_a_whole_one(share):
    rng = np.random.default_rng(0)
    states, table = (np.float32(rng.normal(size=shape)) for shape in ((3, 2, 5, 4), (7, 4)))
    targets = np.where(rng.random((3, 2, 5)) < share, rng.integers(7, size=(3, 2, 5)), -1)

    def both(scores_fn):
        def one(x, y):
            own = jax.numpy.asarray(table)
            return scores_fn(x, own, y), jax.grad(lambda x: scores_fn(x, own, y).sum())(x)

        return jax.jit(jax.vmap(one))(states, targets)

    (ours, slopes), (whole, expected) = both(head.frozen_scores), both(head.scores)
    chances = np.take_along_axis(special.log_softmax(states @ table.T, -1), targets[..., None], -1)
    np.testing.assert_allclose(ours[..., 0], chances[..., 0] * (targets >= 0), atol=1e-5)
    np.testing.assert_allclose(ours, whole, atol=1e-5)
    np.testing.assert_allclose(slopes, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "model_type=mamba"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type=yarn"),
        ({"hidden_act": "swish2"}, "swish2"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"intermediate_size": 13}, "other shapes"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tiny, changes, cause):
    with pytest.raises(InputError, match=cause):
        opened(tiny("llama", **changes)[0])


def test_a_folder_is_pinned_and_no_pickle_is_read(tiny):
    folder, _ = tiny("gpt2")
    source = hub.pin(str(folder))
    (folder / "model.safetensors").write_bytes(b"other")
    with pytest.raises(InputError, match="has changed"):
        source.config()
    with pytest.raises(InputError, match="damaged"):
        opened(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Pickled"):
        opened(folder)


@pytest.mark.slow
@pytest.mark.download
def test_distilgpt2_counts_on():
    try:
        hub.pin("distilbert/distilgpt2")
    except InputError as error:
        pytest.skip(str(error))
    source, decoder, model = opened("distilbert/distilgpt2", rank=0)
    encoder, params = (
        TextEncoder(source),
        model.whole(jax.eval_shape(model.init_fn, jax.random.key(0))),
    )
    (prompt,) = encoder.tokens_of(["One, two, three,"])
    assert (
        encoder.text_of(next_token.generate(decoder, params, prompt, 5, ())) == " four, five, six"
    )
    assert len(source.revision) == 40 and len(encoder.tokens_of(["<|endoftext|>"])[0]) > 1
