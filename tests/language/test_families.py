"""Each family against what `transformers` and PEFT computed; see `record_families.py`."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load, load_file

from fedjax_unlearn._internal import hub, trees
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.kinds.encoder import ModelOptions
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.models import adapters
from fedjax_unlearn.models.language import checkpoints, configs, next_token
from fedjax_unlearn.models.language.transformers import Decoder
from tests.language.record_families import CONFIGS, FOLDER, TOKENS

ADAPTERS = "adapter_model.safetensors"
logits = jax.jit(next_token.logits, static_argnums=0)


@pytest.fixture
def saved(tiny, tmp_path):
    """Copies a family's files beside a tokenizer, and pins them."""

    def saved(family, config="config.json", **changes):
        folder = shutil.copytree(FOLDER / family, tmp_path / config)
        shutil.copy(tiny("llama")[0] / "tokenizer.json", folder)
        options = json.loads((folder / config).read_text()) | changes
        (folder / "config.json").write_text(json.dumps(options))
        return hub.pin(str(folder))

    return saved


def opened(source):
    """The decoder, its model, and the adapters that PEFT saved."""
    decoder = Decoder(checkpoints.architecture(source), 2)
    model = checkpoints.with_base(next_token.as_model(decoder), source)
    theirs = load_file(f"{source.name}/{ADAPTERS}")
    params = trees.map_named(
        lambda path, _: theirs[f"base_model.model.{path.replace('/', '.')}.weight"].T,
        jax.eval_shape(model.init_fn, jax.random.key(0)),
    )
    return decoder, model, params


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_exported_adapters_are_those_of_transformers_and_peft(saved, family):
    source = saved(family)
    decoder, model, tuned = opened(source)
    expected = np.load(FOLDER / family / "logits.npz")
    for name, params in {"base": jax.tree.map(np.zeros_like, tuned), "tuned": tuned}.items():
        found = logits(decoder, model.whole(params), np.array([TOKENS]))[0]
        np.testing.assert_allclose(found, expected[name], atol=1e-4)

    files = checkpoints.adapter_files(decoder, source, trees.flatten(tuned))
    np.testing.assert_equal(load(files[ADAPTERS]), load_file(FOLDER / family / ADAPTERS))


@pytest.mark.parametrize("family", CONFIGS)
def test_the_keys_of_transformers_4_and_5_give_the_same_model(saved, family):
    assert configs.configured(saved(family, "config_4.json")) == configs.configured(saved(family))


def test_the_cache_keeps_to_a_sliding_window(saved):
    decoder, model, params = opened(saved("qwen3"))
    params = model.whole(params)
    tokens = [*TOKENS[:8], *next_token.generate(decoder, params, TOKENS[:8], 17, ())]
    likeliest = logits(decoder, params, np.array([tokens[:-1]]))[0].argmax(1)
    assert likeliest[7:].tolist() == tokens[8:] and len(set(tokens[8:])) > 2


@pytest.mark.slow
def test_bfloat16_weights_stay_so_on_an_accelerator_and_give_the_same_gradients(saved, monkeypatch):
    """The CPU stands in for the accelerator."""
    _, wide, params = opened(saved("gemma3_text"))
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        _, narrow, _ = opened(saved("gemma3_text", "config_4.json"))
    types = [{str(x.dtype) for x in one.frozen.values()} for one in (wide, narrow)]
    assert types == [{"float32"}, {"bfloat16"}]

    inputs = {"tokens": np.array([TOKENS]), "mask": np.ones((1, 23), bool)}

    def grads(model):
        def loss_fn(params):
            outputs, _ = model.training_outputs(model.whole(params), (), inputs, None, None)
            return -outputs[:, 0].mean()

        return jnp.concatenate(
            [*map(jnp.ravel, jax.tree.leaves(jax.jit(jax.grad(loss_fn))(params)))]
        )

    expected = grads(wide)
    np.testing.assert_allclose(grads(narrow), expected, atol=1e-5)
    rounded = [grads(adapters.computing_in("bfloat16", one)) for one in (narrow, wide)]
    np.testing.assert_array_equal(*rounded)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3_text", {"model_type": "gemma3"}, "model_type=gemma3, .* text-only"),
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping=30"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"rope_parameters": {"full_attention": {"type": "yarn"}}}, "type=yarn"),
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ("qwen3", {"model_type": "qwen3_moe"}, "model_type=qwen3_moe"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "damaged .layer_types"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "no 'low_freq_factor'"),
    ],
)
def test_a_variation_that_is_not_implemented_is_refused_by_name(saved, family, changes, cause):
    with pytest.raises(InputError, match=cause):
        configs.configured(saved(family, **changes))


def test_a_special_token_beyond_the_model_does_no_harm(tiny):
    """The tokenizer of Gemma 3's text models has a token for images, which those models lack."""
    folder, _ = tiny("llama")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    encoder = TextEncoder.unfitted(ModelOptions(pretrained=hub.pin(str(folder))))
    assert tokenizer.token_to_id("<image>") == 16 > max(encoder.tokens_of(["who <image>"])[0])
