"""Compiled programs hold nothing that was fitted to data, and do not pile up."""

import gc
import re

import jax
import numpy as np
import pandas as pd
import pytest

from fedjax_unlearn import federated, unlearning
from fedjax_unlearn._internal import hashing
from fedjax_unlearn.federated import History, programs
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.models import adapters, recommender
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.runs import Run
from fedjax_unlearn.serving import Exported
from fedjax_unlearn.unlearning import guards, methods
from tests import samples

# Both are exact in float32, and no other number of a program is near either.
MEAN, SCALE = 7654.25, 321.125
needs_maps = pytest.mark.skipif(not programs.count_maps(), reason="No /proc/self/maps.")


@pytest.fixture
def compiled():
    """The names of the programs that have been compiled, or read from the cache on disk."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.fixture
def holding(tmp_path):
    """`values -> names` of the programs so far that hold any of these numbers as a constant."""

    def holding(*values):
        texts = {path.name: path.read_text() for path in (tmp_path / "ir").iterdir()}
        assert texts
        return [name for name, text in texts.items() if np.isin(values, constants(text)).any()]

    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path / "ir"))
    yield holding
    jax.config.update("jax_dump_ir_to", "")


def constants(text):
    """The numbers in a program's text. Long arrays are in hexadecimal."""
    found = []
    for body in re.findall(r"dense<(.*?)>", text):
        if body.startswith('"0x'):
            content = bytes.fromhex(body[3:-1])
            for kind in ("<u4", "<f4"):
                found += np.frombuffer(content, kind, len(content) // 4).tolist()
        else:
            found += map(float, re.findall(r"\d+\.?\d*(?:[eE][-+]\d+)?", body))
    return found


def scaled_federation(mean=MEAN, scale=SCALE, **keywords):
    model = adapters.computing_in("bfloat16", adapters.scaled(samples.LINE, mean, scale))
    rows = {name: samples.rows_of(name, regression=True) for name in "abcdef"}
    examples = {name: (x, mean + scale * y) for name, (x, y) in rows.items()}
    return samples.line_federation(examples, model, **keywords)


def test_the_search_finds_a_constant(holding):
    jax.jit(lambda x: x * SCALE)(1.0)
    jax.jit(lambda x: x + np.arange(200, dtype=np.float32) * MEAN)(1.0)
    assert len(holding(SCALE)) == len(holding(MEAN)) == 1


@pytest.mark.slow
def test_no_method_or_guard_compiles_in_the_labels_mean_or_scale(holding, monkeypatch):
    trained = samples.trained(scaled_federation(), 3, "full")
    requests = [(name, {}) for name in methods.METHODS if name != "fedquit"]
    requests += [("coupled", {"guard": name}) for name in guards.GUARDS]
    for method, options in requests:
        removal = unlearning.forget(*trained, ["a"], method, **options)
        removal.federation.train(removal.state, 1)
    monkeypatch.setattr(guards, "_MAX_STORED", 0)
    removal = unlearning.forget(*trained, ["a"], "coupled", guard="ogd")
    removal.federation.train(removal.state, 1)
    assert not holding(MEAN, SCALE)


@pytest.mark.slow
@pytest.mark.parametrize("selection", ["flrd", "small_loss:0.2"])
def test_a_run_with_a_selector_compiles_in_no_statistic_of_its_labels(holding, tmp_path, selection):
    rows = {name: samples.rows_of(name, regression=True) for name in "abcd"}
    changed = {name: (x, MEAN + SCALE * y) for name, (x, y) in rows.items()}
    data = samples.save_clients(tmp_path / "data.npz", "", changed=changed)
    run = samples.train(tmp_path / "run", data, 2, selection=selection, validation_fraction=0.2)
    run.predict(rows["a"][0])
    assert not holding(*fitted_by(run))


def fitted_by(run):
    """The labels' mean and scale, as a program's text may round them."""
    with run._session({}) as session:
        encoder = session.members.encoder
    values = np.float32([encoder.mean, encoder.scale])
    return [*values.tolist(), *(float(f"{value:.9g}") for value in values)]


@pytest.mark.slow
def test_no_program_holds_a_vocabulary_or_starting_weights(holding):
    values = {"user": ["u"], "item": ["rare"], "genres": ["odd"], "title": ["gem"]}
    for patterns in ((), ("towers/item/*",)):
        start = Start(patterns, arrays={"towers/bias": np.array(MEAN, np.float32)})
        model = start.applied_to(recommender.recommender(values))
        federation = samples.line_federation({"u": (np.ones((1, 1)), np.ones(1))}, model)
        assert federation.init(0).params["towers"]["bias"] == MEAN
    hashes = [hashing.hash_of(field, own[0]) for field, own in values.items()]
    assert not holding(MEAN, *np.array(hashes, "<u8").view("<u4").tolist())


def test_an_exported_program_stays_out_of_the_cache_on_disk(run, tmp_path):
    def note(event, **_):
        stored.append(event.endswith("cache_misses"))

    run.export(tmp_path / "served")
    stored, option = [], "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[option]
    jax.config.update(option, 0)
    jax.monitoring.register_event_listener(note)
    try:
        Exported(tmp_path / "served").predict(np.zeros((1, 6)))
        assert not any(stored)
        jax.jit(lambda x: x + 0.123456)(np.ones(3))
        assert any(stored)
    finally:
        jax.monitoring.unregister_event_listener(note)
        jax.config.update(option, usual)


def test_another_mean_and_scale_need_no_new_program(compiled):
    for mean, scale in ((MEAN, SCALE), (-3.0, 0.5)):
        compiled.clear()
        federation, state, history = samples.trained(scaled_federation(mean, scale), 3)
        unlearning.forget(federation, state, history, ["a"], "residual")
        x, y = federation.clients.read(np.arange(4))
        found, _ = evaluate(federation.model, state.params, None, x, y)
        weights = np.float64(state.params)
        np.testing.assert_allclose(found, mean + scale * (x @ weights[:6] + weights[6]), rtol=1e-5)
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 2),
        ({"method": "retrain"}, 0),
        ({"guard": "ogd", "guard_rounds": 1, "ogd_capacity": 99}, 2),
    ],
)
def test_requests_of_ragged_clients_share_their_programs(compiled, options, most):
    """The rows fall from 7,140 to about 4,500, and no two leavers have the same number."""
    rng = np.random.default_rng(0)
    sizes = [*rng.permutation(np.arange(65, 99)), *[120] * 36]
    inputs = [rng.normal(size=(size, 6)).astype(np.float32) for size in sizes]
    examples = {str(at): (x, x[:, 0] + x[:, 1] ** 2) for at, x in enumerate(inputs)}
    examples |= {f"small {at}": (inputs[0][:1], inputs[0][:1, 0]) for at in range(40)}
    federation = samples.line_federation(examples)
    state, history = federation.train(federation.init(0), 12, History(keep_shares=True))
    for number in range(34):
        if number == 2:
            compiled.clear()
        removal = unlearning.forget(federation, state, history, [str(number)], **options)
        federation = removal.federation
        state, history = federation.train(removal.state, 1, removal.history)
    assert len(compiled) <= most


@pytest.mark.slow
@needs_maps
def test_a_run_whose_model_shrinks_at_each_request_keeps_its_maps_in_a_band(tmp_path, monkeypatch):
    owners = np.repeat(list("abcdefghi"), np.arange(8, 17))
    table = pd.DataFrame({"shop": owners, "town": np.char.add("town ", owners)})
    table = table.assign(y=np.arange(len(table)) % 2)
    run = Run.create(
        tmp_path / "run", dataset=table, label_column="y", client_column="shop", **samples.SMALL
    )
    run.train(2)
    monkeypatch.setattr(programs, "make_room", programs._Keeper().make_room)
    monkeypatch.setattr(programs, "_MOST_NEW_MAPS", 300)
    jax.clear_caches()
    gc.collect()
    start, maps, widths = programs.count_maps(), [], set()
    for name in "abcdef":
        run.forget([name])
        maps.append(programs.count_maps())
        widths.add(len(run.export()["Dense_0/kernel"]))
    assert len(widths) == 6
    # One request's programs hold about 300, so the six would hold 1,800.
    assert max(maps) < start + 300 + 300


@pytest.mark.slow
@needs_maps
def test_programs_of_ever_new_models_are_dropped_and_those_of_a_few_are_kept(monkeypatch, compiled):
    def use(width):
        evaluate(model, np.ones(width), None, np.ones((1, width)), np.ones(1))

    model = federated.Model(None, lambda w, x: x @ w, federated.squared_error)
    users_fn = jax.jit(lambda x: x + 1)
    monkeypatch.setattr(programs, "make_room", programs._Keeper().make_room)
    for _ in range(2):  # A model that shrinks drops neither its programs nor the user's.
        compiled.clear()
        users_fn(1.0)
        for width in (4, 3, 2):
            use(width)
    assert not compiled

    monkeypatch.setattr(programs, "_MOST_NEW_MAPS", 40)
    start = programs.count_maps()
    for width in range(5, 45):
        use(width)
    assert programs.count_maps() < start + 100
