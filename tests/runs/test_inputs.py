"""What a run and its export predict for inputs that differ in form from the training data."""

import json

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import kinds
from fedjax_unlearn.data import read_mnist
from fedjax_unlearn.data.dataset import Columns
from fedjax_unlearn.kinds import pixels
from fedjax_unlearn.kinds.encoder import Fitting, ModelOptions
from fedjax_unlearn.runs import InputError, Run
from fedjax_unlearn.runs.clients import enrolment
from fedjax_unlearn.serving import Exported
from tests import samples

BYTES = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
Y = np.arange(6) % 2


def fit(dataset, model="mlp"):
    rows = np.arange(len(dataset.train.labels))
    return kinds.named(dataset.kind).fit(dataset, rows, Fitting(ModelOptions(model)))


@pytest.mark.parametrize("reading", [1, 3])
@pytest.mark.parametrize(
    ("trained", "given"),
    [(BYTES, BYTES / 255), (BYTES, BYTES / 64 - 2), (BYTES / 255, BYTES), (BYTES / 64 - 2, BYTES)],
)
def test_pixels_on_another_scale_are_refused(trained, given, reading):
    encoder = fit(kinds.load({"x": trained, "y": Y}, reading=reading))
    with pytest.raises(InputError, match="Bring all pixels to one scale"):
        encoder.encode_inputs(given, reading)
    for usual in (trained[:1], 0 * trained, trained // 100):
        assert encoder.encode_inputs(usual, reading).shape == usual.shape


def test_a_moved_range_gets_a_warning(caplog):
    pixels.require_range(pixels.FRACTIONS, BYTES / 255 - 0.03, "Noisy")
    pixels.require_range(pixels.FRACTIONS, BYTES / 127.5 - 1, "Centred")
    pixels.require_range(pixels.SIGNED, BYTES / 255, "Raw")
    assert [message.split()[0] for message in caplog.messages] == ["Centred", "Raw"]


def test_a_client_or_a_test_set_on_another_scale_is_refused(tmp_path):
    with pytest.raises(InputError, match="Client 'b' has values from 0 to 1"):
        Run.create(tmp_path / "run", dataset={"a": (BYTES, Y), "b": (BYTES / 255, Y)})
    arrays = {"x": BYTES / 255, "y": Y, "x_test": BYTES, "y_test": Y}
    with pytest.raises(InputError, match="The test set has values from 0 to 255"):
        Run.create(tmp_path / "run", dataset=arrays, num_clients=2)


def test_an_npy_file_is_an_input_in_either_order_of_channels(tmp_path):
    encoder = fit(kinds.load({"x": BYTES, "y": Y}))
    for x in (BYTES, BYTES.transpose(0, 3, 1, 2)):
        np.save(tmp_path / "x.npy", x)
        found = encoder.encode_inputs(str(tmp_path / "x.npy"), 3)
        np.testing.assert_array_equal(found, BYTES / np.float32(255))
    np.save(tmp_path / "x.npy", np.array([None]))
    with pytest.raises(InputError, match=r"x\.npy cannot be read"):
        encoder.encode_inputs(tmp_path / "x.npy", 3)


def test_only_our_convolutional_models_have_the_channels_moved():
    first = {"x": BYTES.transpose(0, 3, 1, 2), "y": Y}
    found = fit(kinds.load(first), "cnn").encode_inputs(first["x"], 3)
    np.testing.assert_array_equal(found, BYTES / np.float32(255))
    assert not fit(kinds.load(first), lambda spec: None).channels_first
    assert not fit(kinds.load(first, reading=2), "cnn").channels_first


@pytest.mark.slow
def test_images_in_pytorchs_order_give_the_same_model_and_export(tmp_path):
    first = BYTES.transpose(0, 3, 1, 2)
    runs = [
        samples.train(tmp_path / name, {"a": (x, Y), "b": (x[:4], Y[:4])}, 1, model="cnn")
        for name, x in (("first", first), ("last", BYTES))
    ]
    samples.assert_same_model(*runs)
    runs[0].export(tmp_path / "served")
    served = Exported(tmp_path / "served")
    np.testing.assert_allclose(served.predict(first), runs[1].predict(BYTES), atol=1e-6)
    with pytest.raises(InputError, match="one scale"):
        served.predict(first / 255)


def test_a_row_of_missing_values_gets_an_output_and_a_warning(tmp_path, caplog):
    frame = pd.DataFrame({"a": [1.0, 3.0], "b": [0.0, 2.0], "y": ["u", "v"]})
    encoder = fit(kinds.load(frame, columns=Columns("y")))
    (tmp_path / "new.csv").write_text("a,b\n3,2\n,\n1,0\n")
    assert encoder.encode_inputs(tmp_path / "new.csv", 2).tolist() == [[1, 1], [0, 0], [-1, -1]]
    assert "new.csv, line 3" in caplog.text


def test_reviews_give_neither_the_reviewers_name_nor_a_title():
    user, item = np.divmod(np.arange(36), 3)
    frame = pd.DataFrame({"user_id:token": user, "asin": item, "overall": 1 + item})
    frame = frame.assign(reviewerName=user % 4, badge=100 + user, plan=user % 2, title=frame.index)
    dataset = kinds.load(frame.assign(reviewerName="Ng " + frame.reviewerName.astype(str)))
    assert dataset.catalogue.users["3"] == {"plan": "1"}
    assert dataset.settled["item_columns"] == () and dataset.catalogue.items["0"].title == ""
    assert kinds.load(frame.assign(title=2.0 + item)).catalogue.items["0"].title == "2.0"


@pytest.mark.slow
def test_ratings_are_predicted_within_the_scale_of_the_retained_users(tmp_path):
    user, item = np.divmod(np.arange(60), 10)
    stars = np.where(user == 5, 100, 40 + 20 * (item % 2))
    frame = pd.DataFrame({"user": 1.0 * user, "item": item, "rating": stars})
    run = Run.create(tmp_path / "run", dataset=frame)
    run.train(1)
    run.forget([5.0], "retrain")
    run.train(40)
    run.export(tmp_path / "served")
    assert json.loads((tmp_path / "served" / "model.json").read_text())["limits"] == [40, 60]
    pairs = {"user": frame.user[:50], "item": item[:50]}
    found = run.predict(pairs)
    assert 40 <= found.min() < 45 and 55 < found.max() <= 60
    np.testing.assert_allclose(Exported(tmp_path / "served").predict(pairs), found, rtol=1e-5)


def test_a_folder_may_be_given_as_text(tmp_path):
    with pytest.raises(InputError, match="has no train-images"):
        read_mnist(str(tmp_path))


@pytest.mark.parametrize(("reading", "clients"), [(2, {"7", "7.0"}), (3, {"7"})])
def test_a_run_keeps_its_reading_and_has_the_format_of_it(tmp_path, monkeypatch, reading, clients):
    data = tmp_path / "t.csv"
    data.write_text("who,size,y\n7,1,u\n7.0,2,v\n")
    with monkeypatch.context() as earlier:
        earlier.setattr(enrolment, "READING", reading)
        Run.create(tmp_path / "run", dataset=data, label_column="y", client_column="who")
    run = Run.open(tmp_path / "run")
    assert set(run.update()["clients"]) == clients and run.status()["format"] == reading
