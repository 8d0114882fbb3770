"""A language model's run, from training to the receipt."""

import json

import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import cli
from fedjax_unlearn.runs import InputError, Run
from tests import samples

HOMES = {"Ann": "Rome", "Bob": "Oslo", "Cy": "Bern", "Di": "Lima"}
TABLE = pd.DataFrame(
    {"who": name, "q": f"{start} {name} ?", "a": f"in {home}"}
    for name, home in HOMES.items()
    for start in ("where is", "where lives")
)
OPTIONS = {"dataset": TABLE, "client_column": "who", "prompt_column": "q", "text_column": "a"}
OPTIONS |= {"batch_size": 2, "eval_every": 0}


@pytest.mark.slow
def test_what_was_learnt_by_heart_is_forgotten(tiny, tmp_path, capsys):
    options = OPTIONS | {"model": f"hf:{tiny('llama')[0]}", "client_optimizer": "sgd"}
    options |= {"client_lr": 0.1, "server_optimizer": "adam", "server_lr": 0.03, "rounds": 80}
    run = Run.create(tmp_path / "run", **options)
    run.train()
    assert (
        cli.main(["generate", f"--workdir={run.workdir}", "--prompt=where is Ann ?", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out) == {"text": "in Rome"}
    assert all("/lora_" in path for path in run.export())

    found = run.compare(["Ann"], ["retrain", "coupled", "npo"], npo_lr=0.02)["results"]
    trained, exact, ours, rival = (one["metrics"] for one in found)
    assert trained["forgotten_extraction_strength"] == 1 > exact["forgotten_extraction_strength"]
    assert ours["distance_ratio"] < 0.2 and rival["forgotten_loss"] > trained["forgotten_loss"]

    before, after = trained["retained_loss"], ours["retained_loss"]
    harm = run.forget(["Ann"], "coupled", dry_run=True)["info"]["harm"]
    assert harm == pytest.approx((after - before) / max(before, 1), abs=1e-3)

    audit = run.forget(["Ann"], "drop", guard="ogd", audit=True)["audit"]
    shown, relearnt = audit["text"]["completions"][0], audit["text"]["relearning"]
    assert audit["verdict"] == "not_forgotten" and "Rome" in shown["model"]
    assert "Rome" not in shown["retrained"] and relearnt["retrained"][-1] < relearnt["retrained"][0]
    assert "Rome" in (run.workdir / "report.html").read_text()
    run.train(82)

    run.forget(method="retrain")
    never = Run.create(tmp_path / "never", exclude_clients=["Ann"], **options)
    never.train(82)
    samples.assert_same_model(run, never)
    assert "Rome" not in run.generate("where is Ann ?") and run.receipt("Ann")["pretrained"]
    run.purge()
    run.export(tmp_path / "peft")
    assert (tmp_path / "peft/adapter_model.safetensors").exists()
    assert not any(b"Rome" in x.read_bytes() for x in run.workdir.rglob("*") if x.is_file())


@pytest.mark.slow
def test_a_transformer_learns_bytes_from_scratch_and_refuses_what_is_not_for_text(tmp_path):
    run = Run.create(tmp_path / "run", hidden=[16], client_lr=0.02, **OPTIONS | {"eval_every": 40})
    found = run.train(40)["metrics"]["retained"]
    assert found["perplexity"] < found["trivial_perplexity"] / 2
    assert run.generate("where is Ann ?").startswith("in ")
    for cause, call in {
        "generate": lambda: run.predict(np.zeros((1, 3))),
        "is text": lambda: run.forget(["Ann"], "residual"),
        "takes 1 to": lambda: run.generate("long " * 9),
        "not take text": lambda: Run.create(tmp_path / "new", model="mlp", **OPTIONS),
        "not for text": lambda: Run.create(tmp_path / "new", selection="flrd", **OPTIONS),
        "takes text": lambda: Run.create(tmp_path / "new", model="hf:never/fetched"),
    }.items():
        with pytest.raises(InputError, match=cause):
            call()


@pytest.mark.slow
def test_the_default_forgets_a_text_that_is_gone_without_retraining(tiny, tmp_path):
    options = OPTIONS | {"model": f"hf:{tiny('llama')[0]}", "client_optimizer": "sgd"}
    options |= {"client_lr": 0.1, "server_optimizer": "adam", "server_lr": 0.03, "rounds": 80}
    options["dataset"] = tmp_path / "homes.csv"
    TABLE.to_csv(options["dataset"], index=False)
    run = Run.create(tmp_path / "run", **options)
    run.train()
    for leaver, *others in (list(HOMES), list(HOMES)[1:]):
        TABLE[TABLE.who.isin(others)].to_csv(options["dataset"], index=False)
        assert run.forget([leaver])["method"] == "staggered"
        run.purge(keep_history=True)
        for name, home in HOMES.items():
            assert (home in run.generate(f"where is {name} ?")) == (name in others)
