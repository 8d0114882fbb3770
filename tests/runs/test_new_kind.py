"""A kind of data from outside the package: DNA, as counts of the letters that training has seen."""

import dataclasses
import functools

import numpy as np
import pytest

from fedjax_unlearn import kinds, models
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.data import Dataset, Examples
from fedjax_unlearn.runs import InputError, Run
from tests import samples


class Strands(Dataset):
    kind = "dna"

    @functools.cached_property
    def row_hashes(self):
        return np.array([hashing.hash_of(*row) for row in zip(*self.train, strict=True)], np.uint64)


@dataclasses.dataclass(frozen=True)
class DnaEncoder(kinds.Encoder):
    kind = "dna"
    letters: tuple[str, ...]
    classes: tuple[int, ...] = (0, 1)

    @classmethod
    def read(cls, source):
        if source.path is None or source.path.suffix != ".dna":
            return None
        labs, strands, labels = np.loadtxt(source.path, str, unpack=True)
        owners = {str(lab): np.flatnonzero(labs == lab) for lab in np.unique(labs)}
        return Strands(Examples(strands, labels.astype(int)), owners)

    @classmethod
    def fit(cls, dataset, rows, fitting):
        return cls(tuple(sorted(set("".join(dataset.train.inputs[rows])))))

    def encode_inputs(self, inputs, reading=None):
        counts = [[strand.count(letter) for letter in self.letters] for strand in inputs]
        return np.float32(counts).reshape(-1, len(self.letters)) / 4

    def encode(self, examples, dataset=None):
        return Examples(self.encode_inputs(examples.inputs[:]), np.int32(examples.labels))

    def network(self, options):
        spec = models.ModelSpec((len(self.letters),), 2, "classification")
        return models.as_model(models.MLP(2), spec)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Four labs, of which only d has the letter N. The label is whether A outnumbers C."""
    monkeypatch.setattr(kinds, "_KINDS", dict(kinds._KINDS))
    kinds.register(DnaEncoder)
    rng, lines = np.random.default_rng(0), []
    for lab in np.repeat(list("abcd"), 20):
        strand = "".join(rng.choice(list("ACGTN" if lab == "d" else "ACGT"), 12))
        lines.append(f"{lab} {strand} {int(strand.count('A') > strand.count('C'))}\n")
    (tmp_path / "labs.dna").write_text("".join(lines))
    return tmp_path / "labs.dna"


@pytest.mark.slow
def test_a_new_kind_trains_forgets_predicts_and_is_audited(data, tmp_path):
    run = Run.create(tmp_path / "run", dataset=data, client_lr=0.5)
    run.train(10)
    assert run.predict(["AAAAAAGT", "CCCCCCGT"]).argmax(1).tolist() == [1, 0]

    assert run.forget(["a"], "residual")["info"]["correction_norm"] > 0
    assert Run.open(run.workdir).audit(floor=False).per_client.keys() == {"a"}

    run.forget(["d"], "retrain")
    assert run.export()["Dense_0/kernel"].shape == (4, 2)
    fresh = Run.create(tmp_path / "fresh", dataset=data, client_lr=0.5, exclude_clients=["a", "d"])
    fresh.train(10)
    samples.assert_same_model(run, fresh)


def test_a_kind_says_what_it_lacks_and_must_be_registered_to_open_its_run(data, tmp_path):
    run = Run.create(tmp_path / "run", dataset=data)
    with pytest.raises(InputError, match="exports no folder"):
        run.export(tmp_path / "served")
    del kinds._KINDS["dna"]
    with pytest.raises(InputError, match="No kind of data is called 'dna'"):
        run.predict(["ACGT"])
