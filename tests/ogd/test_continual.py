"""The tasks of the continual-learning experiment, on a few synthetic images."""

import numpy as np

from experiments.continual.tasks import Examples, make_task

RNG = np.random.default_rng(0)
DATA = Examples(RNG.random((20, 784), np.float32), np.arange(20, dtype=np.int32) % 10)


def test_tasks_turn_permute_and_split_the_images():
    turned = np.rot90(DATA.images.reshape(-1, 28, 28), axes=(1, 2)).reshape(-1, 784)
    np.testing.assert_allclose(make_task(DATA, "rotated", 2, 45, 0).images, turned, atol=1e-6)

    permuted = make_task(DATA, "permuted", 1, 0, 0).images
    assert (permuted != DATA.images).mean() > 0.9
    np.testing.assert_array_equal(np.sort(permuted), np.sort(DATA.images))

    split = make_task(DATA, "split", 3, 0, 0)
    np.testing.assert_array_equal(2 * split.heads + split.labels, [6, 7, 6, 7])
