import runpy

import pytest


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield lambda name: runpy.run_module(f"examples.{name}")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_removal_in_memory_lands_near_retraining(example):
    found = example("in_memory")
    assert found["removal"].method.name == "secant" and found["distance_ratio"] < 0.2


@pytest.mark.slow
def test_hes_chain_moves_the_leaver_and_spares_the_protected(example):
    moved = example("he_chain")["moved"]
    assert moved["b"] < 0.01 * moved["a"]


def test_a_model_from_scikit_learn_gets_a_verdict_for_each_leaver(example):
    found = example("audit_elsewhere")["verdicts"]
    assert found["Newton step"] == {"Ann": "forgotten", "Bob": "forgotten"}
    assert found["Newton step for Ann alone"]["Bob"] == "not_forgotten"
    assert "forgotten" not in found["Noise"].values()


@pytest.mark.slow
def test_ogd_keeps_one_task_while_nnx_learns_another(example):
    found = example("keep_a_task")["found"]
    assert found["protected"][0] > found["plain"][0] + 0.3 and found["protected"][1] > 0.6
