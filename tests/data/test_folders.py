"""The folders that federated data comes in: their splits, their clients and their formats."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedjax_unlearn import kinds
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import image_files, sources
from fedjax_unlearn.data.dataset import Columns

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_tables(folder, names):
    """One row in each file, whose `size` is the file's position among the names."""
    for at, name in enumerate(names.split()):
        made(folder / name).write_text(f"size,y\n{at},a\n")
    return folder


def sizes(owners):
    return owners and {name: len(rows) for name, rows in owners.items()}


@pytest.mark.parametrize(
    ("names", "clients", "test", "validation"),
    [
        ("train.csv test.csv dev.csv", None, [1], [2]),
        ("mnist_train.csv mnist_test.csv", None, [1], []),
        (
            "data/train-00000-of-00002.csv data/train-00001-of-00002.csv data/test.csv",
            None,
            [2],
            [],
        ),
        ("a_train.csv b_train.csv a_test.csv b-val.csv", {"a": 1, "b": 1}, [2], [3]),
        ("Train/a.csv Train/b.psv Test/a.csv raw/all.csv", {"a": 1, "b": 1}, [2], []),
        ("a/train.csv b/train.csv a/test.csv b/test.csv", {"a": 1, "b": 1}, [2, 3], []),
        ("a/may.csv a/june.csv b/may.csv test/all.csv", {"a": 2, "b": 1}, [3], []),
        ("a.csv b.csv test.csv", {"a": 1, "b": 1}, [2], []),
        ("a.csv b.csv a_test.csv", {"a": 1, "b": 1}, [2], []),
        ("train_station.csv dev.csv", None, [], [1]),
        ("train_station.csv port.csv", {"train_station": 1, "port": 1}, [], []),
        ("blood_test.csv dev.csv", {"blood_test": 1, "dev": 1}, [], []),
        ("split=train/who=a/0.csv split=test/who=a/0.csv", {"a": 1}, [1], []),
    ],
)
def test_names_give_the_splits_and_the_clients(tmp_path, names, clients, test, validation):
    dataset = kinds.load(save_tables(tmp_path, names), columns=Columns("y"))
    found = [
        one.inputs.table.numbers("size").tolist() if one else []
        for one in (dataset.train, dataset.test, dataset.validation)
    ]
    assert (sizes(dataset.owners), *found[1:]) == (clients, test, validation)
    assert not set(found[0]) & {*test, *validation}


@pytest.mark.parametrize(
    ("names", "match"),
    [
        ("train.csv test.csv extra.csv", "'extra' belongs to neither"),
        ("test.csv val.csv", "only files whose names mark them as held out"),
        ("a.csv val.csv", "'val' looks like a split"),
        ("a.csv a.tsv", "several files for client 'a'"),
        ("part.csv _delta_log/0.json", "Delta table"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, match):
    with pytest.raises(InputError, match=match):
        kinds.load(save_tables(tmp_path, names), columns=Columns("y"))


def test_the_second_reading_trains_on_all_of_a_folders_own_files(tmp_path):
    save_tables(tmp_path, "a_train.csv a_test.csv b.psv more/c.csv")
    dataset = kinds.load(tmp_path, columns=Columns("y"), reading=2)
    assert sizes(dataset.owners) == {"a_test": 1, "a_train": 1} and dataset.test is None


def test_test_rows_keep_their_clients_and_need_labels(tmp_path, caplog):
    (tmp_path / "train.csv").write_text("who,size,y\na,1,u\nb,2,v\n")
    (tmp_path / "test.csv").write_text("who,size,y\nb,3,v\nb,4,u\n")
    (tmp_path / "val.csv").write_text("who,size\nb,3\n")
    dataset = kinds.load(tmp_path, columns=Columns("y", "who"))
    assert sizes(dataset.held_out_owners["test"]) == {"b": 2}
    assert dataset.validation is None and "validation set has nothing in" in caplog.text
    texts = kinds.load(tmp_path, columns=Columns(text_column="y", client_column="who"))
    assert texts.test.inputs["text"].tolist() == ["v", "u"]


def test_test_ratings_point_into_the_training_catalogue(tmp_path):
    (tmp_path / "train.csv").write_text("user,item,rating\na,x,1\nb,y,2\n")
    (tmp_path / "test.csv").write_text("user,item,rating\nb,x,3\nb,new,4\n")
    dataset = kinds.load(tmp_path)
    (inputs, stars), owners = dataset.test, dataset.held_out_owners["test"]
    assert (inputs["user"].tolist(), inputs["item"].tolist(), stars.tolist()) == ([1], [0], [3])
    assert sizes(owners) == {"b": 1} and list(dataset.catalogue.items) == ["x", "y"]


@pytest.mark.parametrize("client", [None, "site"])
def test_parquet_partitioned_by_client(tmp_path, client):
    frame = pd.DataFrame({"site": ["007", "St. Mary/N", "007"], "size": [1, 2, 3], "y": "a"})
    for _ in range(2):  # Each call adds a file to each partition.
        frame.to_parquet(tmp_path, partition_cols=["site"])
    (tmp_path / "_SUCCESS").touch()
    dataset = kinds.load(tmp_path, columns=Columns("y", client))
    assert sizes(dataset.owners) == {"007": 4, "St. Mary/N": 2}
    assert dataset.train.inputs.names == ("size",)
    assert kinds.load(tmp_path, columns=Columns("site")).owners is None


def test_pfllibs_folders(tmp_path):
    x = np.asfortranarray(np.arange(24, dtype=">f4").reshape(2, 3, 2, 2))
    for name in ("train/0", "train/1", "test/1"):
        np.savez_compressed(made(tmp_path / name), data={"x": x, "y": np.array([4, 2])})
    (tmp_path / "config.json").write_text('{"num_clients": 2}')
    made(tmp_path / "rawdata" / "images.npz").touch()
    dataset = kinds.load(tmp_path)
    assert sizes(dataset.owners) == {"0": 2, "1": 2} and dataset.test.labels.tolist() == [4, 2]
    assert sizes(dataset.held_out_owners["test"]) == {"1": 2}
    np.testing.assert_array_equal(dataset.train.inputs[2:], x)
    np.testing.assert_array_equal(sources.read_inputs(tmp_path / "test" / "1.npz", 3), x)


def test_a_pickle_runs_no_code_and_gives_no_objects(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for x in (MakesAFolder(), np.array([1, None]), [1, 2]):
        np.savez(tmp_path / "0.npz", data={"x": x, "y": np.array([0, 1])})
        with pytest.raises(InputError, match="never unpickled"):
            kinds.load(tmp_path / "0.npz")
    assert not (tmp_path / "made").exists()


def test_npz_and_leaf_files_named_after_their_splits(tmp_path):
    for name in ("train", "test"):
        np.savez(made(tmp_path / "npz" / name), x=np.eye(2), y=[0, 1], client=[7.0, 8.0])
        users = {user: {"x": [[1.0]], "y": [0]} for user in "78"}
        made(tmp_path / "leaf" / f"all_{name}.json").write_text(json.dumps({"user_data": users}))
    for dataset in map(kinds.load, (tmp_path / "npz", tmp_path / "leaf")):
        assert sizes(dataset.owners) == sizes(dataset.held_out_owners["test"]) == {"7": 1, "8": 1}


def test_a_folder_of_images_for_each_client(tmp_path):
    names = "train/a/bus/1.png train/a/train/2.PNG train/b/bus/license.bmp test/b/train/1.png"
    for name in names.split():
        Image.fromarray(PIXELS).save(made(tmp_path / name))
    (tmp_path / "train" / "a" / "bus" / "._1.png").write_text("macOS")
    dataset = kinds.load(tmp_path)
    assert dataset.train.labels.tolist() == ["bus", "train", "bus"]
    assert dataset.test.labels.tolist() == ["train"]
    assert sizes(dataset.owners) == {"a": 2, "b": 1}
    assert sizes(dataset.held_out_owners["test"]) == {"b": 1}
    np.testing.assert_array_equal(dataset.train.inputs, [PIXELS] * 3)
    assert sources.read_inputs(tmp_path / "train" / "a", 3).shape == (2, 6, 5, 3)
    assert kinds.load(tmp_path / "train" / "a").owners is None

    Image.fromarray(PIXELS).save(tmp_path / "train" / "b" / "loose.png")
    with pytest.raises(InputError, match=r"loose\.png.*CLIENT/CLASS/FILE"):
        kinds.load(tmp_path)


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    path, grey = tmp_path / "a.png", PIXELS[..., 0]
    turned = Image.Exif()
    turned[274] = 6  # The camera was held upright.
    for image, options, wanted in [
        (Image.fromarray(np.rot90(PIXELS)), {"exif": turned}, PIXELS),
        (Image.fromarray(grey.astype(np.uint16) * 257), {}, grey[..., None]),
        (Image.fromarray(PIXELS).convert("RGBA"), {}, PIXELS),
        (Image.new("RGBA", (5, 6)), {}, np.full_like(PIXELS, 255)),
        (Image.fromarray(PIXELS).quantize(30), {}, PIXELS),
    ]:
        image.save(path, **options)
        np.testing.assert_array_equal(image_files.read_images([path])[0], wanted)


def test_images_that_do_not_go_together_are_named(tmp_path):
    for name, pixels in {"rgb": PIXELS, "grey": PIXELS[..., 0], "small": PIXELS[:4]}.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "rgb.png").read_bytes()[:60])

    def read(names):
        return image_files.read_images([tmp_path / f"{name}.png" for name in names.split()])

    np.testing.assert_array_equal(read("grey rgb rgb")[0], PIXELS[..., [0, 0, 0]])
    for names, match in [
        ("rgb small", r"small\.png has 5 by 4 pixels"),
        ("grey grey rgb", r"rgb\.png is saved in colour"),
        ("rgb cut", r"cut\.png cannot be read"),
    ]:
        with pytest.raises(InputError, match=match):
            read(names)
