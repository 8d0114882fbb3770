import subprocess
import sys

import numpy as np
import pytest

from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.data.noise import KINDS, parse_noise


@pytest.fixture
def examples():
    rng = np.random.default_rng(0)
    return Examples(np.float32(rng.normal(size=(1000, 4, 2))), rng.integers(5, size=1000))


def plant(text, examples, seed=0, client="a", classes=5, **options):
    return parse_noise(text).plant(examples, seed, client, classes, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_mask_marks_exactly_the_rows_that_changed(examples, kind):
    original = Examples(examples.inputs.copy(), examples.labels.copy())
    noisy, changed = plant(f"{kind}:0.3", examples)
    labels, inputs = noisy.labels != original.labels, (noisy.inputs != original.inputs).any((1, 2))
    wanted, spared = (labels, inputs) if kind in ("uniform", "swap") else (inputs, labels)
    assert changed.sum() == 300 and (changed == wanted).all() and not spared.any()
    np.testing.assert_equal(tuple(examples), tuple(original))
    assert [x.dtype for x in noisy] == [x.dtype for x in original]


@pytest.mark.parametrize("kind", KINDS)
def test_draws_depend_on_the_seed_and_the_id_as_text(examples, kind):
    first = plant(f"{kind}:0.3", examples, 0, 7)
    np.testing.assert_equal(plant(f"{kind}:0.3", examples, 0, "7"), first)
    for seed, client in [(1, 7), (0, 8)]:
        assert (plant(f"{kind}:0.3", examples, seed, client)[1] != first[1]).any()


def test_uniform_noise_reaches_every_other_class_equally(examples):
    noisy, _ = plant("uniform:1", examples._replace(labels=np.full(1000, 2)))
    counts = np.bincount(noisy.labels)
    # Binomial(1000, 1/4) has a deviation of 14; this is four of them.
    assert counts[2] == 0 and np.abs(np.delete(counts, 2) - 250).max() < 55


def test_swaps_pair_the_classes_in_order():
    classes = np.array([-1, 1, 10, 20, 30])
    noisy, _ = plant("swap:1", Examples(np.zeros((5, 1)), classes), classes=classes[::-1])
    assert noisy.labels.tolist() == [1, -1, 20, 10, -1]


def test_a_wrong_value_stays_in_the_clients_range(examples):
    examples = examples._replace(labels=np.linspace(1, 5, 1000, dtype=np.float32))
    noisy, changed = plant("uniform:0.5", examples, classes=None)
    assert changed.sum() == 500 and 1 <= noisy.labels.min() <= noisy.labels.max() <= 5
    assert abs(np.corrcoef(noisy.labels[changed], examples.labels[changed])[0, 1]) < 0.15


def test_foreign_inputs_come_from_the_pool_or_are_shuffled(examples):
    pool = np.stack([np.full((4, 2), 8.0), np.full((4, 2), 9.0)])
    noisy, changed = plant("open_set:0.3", examples, foreign=pool)
    assert np.unique(noisy.inputs[changed]).tolist() == [8, 9]
    noisy, _ = plant("open-set:0.3", examples)
    np.testing.assert_equal(*(np.sort(x.inputs.reshape(1000, 8)) for x in (noisy, examples)))


def test_attribute_noise_redraws_half_of_a_row(examples):
    noisy, changed = plant("attribute:0.3", examples)
    assert ((noisy.inputs != examples.inputs).sum((1, 2)) == 4 * changed).all()


def test_each_client_has_its_own_rate(examples):
    assert [plant("swap:0,0.2", examples, client=c)[1].sum() for c in "012"] == [0, 200, 0]
    assert {parse_noise("swap:0,0.2").rate_of(f"shop {i}") for i in range(20)} == {0, 0.2}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [0, 1])
def test_a_tiny_client_may_get_no_noise(examples, kind, size):
    assert plant(f"{kind}:0.4", examples.take(slice(size)))[1].tolist() == [False] * size


@pytest.mark.parametrize("text", ["", "swap", "swap:", "swap:40", "swap:nan", "swap:-1", "x:0.1"])
def test_a_bad_flag_shows_a_good_one(text):
    with pytest.raises(InputError, match=r"swap:0\.4"):
        parse_noise(text)


def test_noise_that_does_not_fit_the_data_is_refused(examples):
    with pytest.raises(InputError, match="regression"):
        plant("swap:1", examples._replace(labels=np.ones(1000)))
    with pytest.raises(InputError, match="two classes"):
        plant("uniform:1", examples, classes=1)
    with pytest.raises(InputError, match="ids"):
        plant("attribute:1", examples._replace(inputs={"item": np.arange(1000)}))


def test_it_loads_no_jax():
    code = "import sys, fedjax_unlearn.data.noise; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
