import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjax_unlearn import kinds
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import arrays, images, ratings
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.data.ratings import Item
from fedjax_unlearn.kinds.encoder import Fitting
from tests import samples

X, Y = np.ones((3, 2)), np.array([0, 1, 0])


@pytest.mark.parametrize(
    ("content", "match"),
    [
        ({"y": Y}, "no array 'x'"),
        ({"x": X}, "no array 'y'"),
        ({"x": X, "y": Y[:2]}, "one value for each of 3 rows"),
        ({"x": X, "y": Y.astype(object)}, "never unpickled"),
        ({"x": X * [[1], [np.nan], [1]], "y": Y, "client": list("abc")}, r"row 1 \(client 'b'\)"),
        ({"x": X, "y": Y, "client": [0.5, 1, 2]}, "integers or strings"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "x_test have shape"),
    ],
)
def test_a_bad_npz_file_is_refused_by_name(tmp_path, content, match):
    np.savez(tmp_path / "data.npz", **content)
    with pytest.raises(InputError, match=match):
        arrays.read_npz(tmp_path / "data.npz")


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.sampled_from([np.savez, np.savez_compressed]), st.floats(0, 1), st.integers(0, 255))
def test_a_changed_byte_gives_the_same_data_or_a_clear_error(tmp_path_factory, save, where, byte):
    save(stream := io.BytesIO(), x=X, y=Y)
    content = bytearray(stream.getvalue())
    content[int(where * (len(content) - 1))] = byte
    (path := tmp_path_factory.getbasetemp() / "changed.npz").write_bytes(content)
    try:
        inputs, labels = arrays.read_npz(path).train
    except InputError as error:
        assert path.name in str(error)
    else:
        assert np.array_equal(inputs, X) and np.array_equal(labels, Y)


def test_idx_files_plain_gzipped_and_cut_short(tmp_path):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    for split, pack in (("train", gzip.compress), ("t10k", bytes)):
        for kind, array in (("images-idx3", pixels), ("labels-idx1", np.uint8([7, 1]))):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(pack(head + array.tobytes()))
    dataset = images.read_mnist(tmp_path)
    np.testing.assert_allclose(255 * dataset.train.inputs[..., 0], pixels, rtol=1e-6)
    assert dataset.test.labels.tolist() == [7, 1]
    (path := tmp_path / "t10k-images-idx3-ubyte").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        images.read_mnist(tmp_path)


def test_cifar_as_an_archive_and_unpacked(tmp_path):
    planes = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
    (folder := tmp_path / "files" / "cifar-10-batches-bin").mkdir(parents=True)
    for label, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        (folder / f"{name}.bin").write_bytes(bytes([label]) + planes.tobytes())
    with tarfile.open(tmp_path / images.CIFAR_ARCHIVE, "w:gz") as archive:
        archive.add(folder, f"../{folder.name}")
    for place in (tmp_path, folder.parent, folder):
        dataset = kinds.load("cifar10", str(place))
        assert dataset.train.labels.tolist() == [0, 1, 2, 3, 4]
        assert dataset.test.inputs[0, 5, 9, 2] == np.float32(planes[2, 5, 9]) / 255
    (folder / "test_batch.bin").write_bytes(b"short")
    with pytest.raises(InputError, match=r"test_batch\.bin.*damaged"):
        images.read_cifar10(folder)


def test_movielens_as_a_zip_and_as_one_table(tmp_path):
    folder = samples.save_ratings(tmp_path / "ml", [1, 2])
    with zipfile.ZipFile(tmp_path / "ml.zip", "w") as archive:
        for path in folder.iterdir():
            archive.write(path, f"ml-1m/{path.name}")
    dataset = kinds.load(str(folder))
    assert dataset.catalogue.items["99"] == Item("Rare Gem (2000)", ("Western",))
    np.testing.assert_array_equal(
        kinds.load(str(tmp_path / "ml.zip")).row_hashes, dataset.row_hashes
    )

    (path := tmp_path / "own.csv").write_text(
        "Who,What,Stars,Title,Country,Mood\n"
        "007,a,4,Up (2009),NZ,ok\n007,b,2,,NZ,sad\n7,a,5,Up (2009),FR,ok\n"
    )
    own = kinds.load(str(path), None, Columns("stars", "who", "what"))
    assert own.catalogue.users == {"007": {"country": "NZ"}, "7": {"country": "FR"}}
    encoder = kinds.RatingsEncoder.fit(own, np.arange(3), Fitting())
    inputs, labels = encoder.encode(own.train, own)
    assert inputs["title"][:, :2].tolist() == [[1, 0], [0, 0], [1, 0]] and labels.tolist() == [
        4,
        2,
        5,
    ]


def test_a_rating_of_an_unlisted_movie_is_pointed_at(tmp_path):
    folder = samples.save_ratings(tmp_path / "ml", [2])
    with (folder / "ratings.dat").open("a") as stream:
        stream.write("2::404::3::0\n")
    with pytest.raises(InputError, match=r"ratings\.dat, line 9: item '404'"):
        ratings.read_movielens(folder)


@pytest.mark.parametrize(
    ("name", "folder", "num_rows", "num_clients"),
    [
        ("mnist", "mnist", 60_000, 0),
        ("adult", "adult", 32_561, 0),
        ("iris", "iris", 150, 0),
        ("movielens-1m", "ml-1m", 1_000_209, 6_040),
        ("movielens-100k", "ml-100k", 100_000, 943),
        (None, "ml-latest-small", 100_836, 610),
    ],
)
@pytest.mark.slow
def test_public_data_loads_whole(real_data, name, folder, num_rows, num_clients):
    dataset = kinds.load(name or str(real_data / folder), str(real_data / folder))
    assert (len(dataset.row_hashes), len(dataset.owners or ())) == (num_rows, num_clients)


def test_iris_needs_no_download():
    dataset = kinds.load("iris")
    assert len(dataset.train.labels) == 150 and dataset.train.labels[0] == "Iris-setosa"


def test_mnist_has_its_writers_as_clients(real_data, tmp_path):
    for path in [*(real_data / "mnist").iterdir(), *(real_data / "qmnist").iterdir()]:
        (tmp_path / path.name).symlink_to(path)
    dataset = kinds.load("mnist-writers", str(tmp_path))
    sizes = [len(rows) for rows in dataset.owners.values()]
    assert (len(sizes), sum(sizes), len(dataset.test.labels)) == (539, 60_000, 10_000)
    train, test = (tmp_path / f"qmnist-{part}-labels-idx2-int.gz" for part in ("train", "test"))
    test.replace(train)
    with pytest.raises(InputError, match="classes differ"):
        kinds.load("mnist-writers", str(tmp_path))
