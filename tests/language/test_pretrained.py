"""A model's files are read as `transformers` reads them, and a stored run's as it read them."""

import fnmatch
import hashlib
import json
import shutil
import types

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import save_file
from tokenizers import normalizers, pre_tokenizers, processors

from fedjax_unlearn._internal import hub
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Examples
from fedjax_unlearn.kinds.encoder import ModelOptions
from fedjax_unlearn.kinds.text import TextEncoder
from fedjax_unlearn.models.language import checkpoints, next_token
from fedjax_unlearn.models.language.transformers import Decoder
from fedjax_unlearn.runs.config import TrainConfig

HEAD, INDEX, COMMIT = "lm_head.weight", "model.safetensors.index.json", "c" * 40
TABLES = {"gpt2": "wte.weight", "llama": "model.embed_tokens.weight"}
PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "b", "é", "Ġ", "▁b", "Ġb", "a▁", "Ã", "©"]


def base(source):
    """The frozen weights, by their keys."""
    model = next_token.as_model(Decoder(checkpoints.architecture(source), 2))
    return {k.replace("/", "."): v for k, v in checkpoints.with_base(model, source).frozen.items()}


def embedding_and_head(source):
    decoder, weights = Decoder(checkpoints.architecture(source)), base(source)
    (table,) = (weights[key] for key in weights if key.endswith(TABLES[decoder.arch.family]))
    return table, table if decoder.arch.is_tied else weights[HEAD]


def encoder_of(name, revision=None, stored=None):
    revision = hub.pin(str(name), revision).revision
    config = TrainConfig(model=f"hf:{name}", model_revision=revision)
    return TextEncoder.unfitted(ModelOptions(pretrained=config.pretrained, max_tokens=12), stored)


def first_digest(folder):
    """The revision under which the first reading pinned a folder."""
    files = [folder / "config.json", folder / "tokenizer.json"]
    files += sorted(folder.glob("model*.safetensors"))
    digests = [hashlib.sha256(path.read_bytes()).digest() for path in files]
    return hashlib.sha256(b"".join(digests)).hexdigest()


def shard(folder, weights, names):
    """Deals the weights out over files of these names, and writes their index."""
    places = {key: names[at % len(names)] for at, key in enumerate(weights)}
    for name in names:
        save_file({key: weights[key] for key in weights if places[key] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return places


def doubled(weights):
    return {key: 2 * one for key, one in weights.items()}


def texts(*pairs):
    prompts, answers = np.array(pairs, object).T
    return Examples({"prompt": prompts, "text": answers}, np.zeros(len(pairs)))


def write_tokenizer(folder, kind, template="<s> $A"):
    merges = [("▁", "b"), ("Ġ", "b")] if kind != "merging" else [("a", "▁")]
    pieces = {piece: at for at, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, merges, unk_token="<unk>"))
    steps = [processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])]
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        steps.insert(0, processors.ByteLevel(trim_offsets=True))
    else:
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
    tokenizer.post_processor = processors.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))


def split(encoder, prompt, text):
    """The pieces that carry no loss, and those that do."""
    inputs, labels = encoder.encode(texts((prompt, text)))
    start = 1 + inputs["mask"][0].argmax()
    parts = inputs["tokens"][0, :start], labels[0, labels[0] >= 0]
    return tuple(" ".join(PIECES[token] for token in part) for part in parts)


@pytest.mark.parametrize("family", TABLES)
@pytest.mark.parametrize("stored", ["embedding", "head", "equal", "different"])
def test_a_tied_model_uses_whichever_of_embedding_and_head_it_stores(tiny, family, stored):
    folder, weights = tiny(family, tie_word_embeddings=True)
    table, key = weights.pop(TABLES[family]), TABLES[family]
    head = table + 1 if stored == "different" else table.copy()
    weights.pop(HEAD, None)
    pair = {"embedding": {key: table}, "head": {HEAD: head}}.get(stored, {key: table, HEAD: head})
    (folder / "model.safetensors").unlink()
    shard(folder, weights | pair, ["one.safetensors", "two.safetensors"])

    source = hub.pin(str(folder))
    np.testing.assert_array_equal(embedding_and_head(source), [table, head])
    assert checkpoints.architecture(source).is_tied == (stored != "different")


def test_only_the_files_that_transformers_reads_are_read_and_pinned(tiny):
    folder, weights = tiny("llama")
    whole = hub.pin(str(folder))
    expected = base(whole)
    save_file(doubled(weights), folder / "model_old.safetensors")
    shard(folder, doubled(weights), ["model-1-of-1.safetensors"])
    assert hub.pin(str(folder)) == whole
    assert list(whole.weight_files()) == [folder / "model.safetensors"]

    (folder / "model.safetensors").unlink()
    places = shard(folder, weights, ["a[1].safetensors", "b.safetensors"])
    own = {key: weights[key] for key in weights if places[key] == "b.safetensors"}
    save_file(doubled(weights) | own, folder / "b.safetensors")
    sharded = hub.pin(str(folder))
    np.testing.assert_equal(*({k: np.array(x[k]) for k in x} for x in (base(sharded), expected)))

    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(places, "b.safetensors")}))
    with pytest.raises(InputError, match="has changed"):
        sharded.config()


def test_a_config_may_name_the_file_of_weights(tiny):
    folder, weights = tiny("llama", transformers_weights="other.safetensors")
    save_file(doubled(weights), folder / "other.safetensors")
    np.testing.assert_array_equal(base(hub.pin(str(folder)))[HEAD], 2 * weights[HEAD])


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (None, "no model.safetensors or model.safetensors.index.json"),
        ([1], "damaged"),
        ({"metadata": {}}, "no weight_map"),
        ({"weight_map": {HEAD: "model-2.safetensors"}}, "no model-2.safetensors"),
        ({"weight_map": {HEAD: "../model-1.safetensors"}}, "within the model's folder"),
        ({"weight_map": {HEAD: "pytorch_model.bin"}}, "Only safetensors"),
    ],
)
def test_shards_without_a_sound_index_are_refused(tiny, index, cause):
    folder, _ = tiny("llama")
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    if index:
        (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(InputError, match=cause):
        hub.pin(str(folder))


@pytest.mark.parametrize("named", [16, -1, [50256, 16], "</s>", True])
def test_an_end_token_that_the_model_lacks_is_refused(tiny, named):
    with pytest.raises(InputError, match="eos_token_id"):
        encoder_of(tiny("llama", eos_token_id=named)[0])


def test_of_several_end_tokens_those_that_the_model_has_count(tiny):
    assert encoder_of(tiny("llama", eos_token_id=[99, 15, 0])[0]).stops == [15, 0]
    assert encoder_of(tiny("llama", eos_token_id=None)[0]).stops == []


@pytest.mark.parametrize(("word", "start"), [(16, 1), (2, 16)])
def test_a_tokenizer_with_any_token_that_the_model_lacks_is_refused(tiny, word, start):
    folder, _ = tiny("llama")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": word}, "?"))
    tokenizer.post_processor = processors.TemplateProcessing("S $A", special_tokens=[("S", start)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(InputError, match="tokens that its model lacks: up to 16"):
        encoder_of(folder)


@pytest.mark.parametrize(
    ("kind", "template", "prompt", "text", "expected"),
    [
        ("marks", "<s> $A", "éa", "b", ("<s> ▁ é a", "▁b </s>")),
        ("marks", "<s> $A", "a", "a", ("<s> ▁ a", "▁ a </s>")),
        ("marks", "<s> $A", "", "a", ("<s>", "▁ a </s>")),
        ("marks", "<s> $A </s>", "a", "b", ("<s> ▁ a", "▁b </s>")),
        ("merging", "<s> $A", "ba", "b", ("<s> ▁ b", "a▁ b </s>")),
        ("bytes", "$A", "aé", "b", ("a Ã ©", "Ġb </s>")),
        ("bytes", "$A", "a", "é", ("a", "Ġ Ã © </s>")),
    ],
)
def test_a_prompt_and_its_text_are_tokenised_as_one(tiny, kind, template, prompt, text, expected):
    folder, _ = tiny("llama", eos_token_id=2)
    write_tokenizer(folder, kind, template)
    encoder = encoder_of(folder)
    assert split(encoder, prompt, text) == expected
    assert PIECES.index("</s>") not in encoder.tokens_of([prompt])[0]


def test_a_stored_run_keeps_the_weights_and_tokens_that_it_began_with(tiny):
    folder, weights = tiny("llama", eos_token_id=2, tie_word_embeddings=True)
    write_tokenizer(folder, "marks")
    save_file(doubled(weights), folder / "model_old.safetensors")
    stored = {"source": [str(folder), first_digest(folder)], "length": 12, "has_prompts": False}
    stored["kind"] = "text"

    old, new = TextEncoder.from_json(stored), encoder_of(folder)
    assert old.to_json() == stored and encoder_of(folder, first_digest(folder)) == old
    assert TextEncoder.from_json(json.loads(json.dumps(new.to_json()))) == new
    assert [split(one, "a", "b")[1] for one in (old, new)] == ["▁ ▁b </s>", "▁b </s>"]
    table = weights[TABLES["llama"]]
    np.testing.assert_array_equal(embedding_and_head(old.source), [2 * table, 2 * table])
    np.testing.assert_array_equal(embedding_and_head(new.source), [table, weights[HEAD]])


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Stands in for the hub: offers a folder as `org/model`, and returns the cache's folder."""

    def serve(folder):
        def download(name, revision, allow_patterns, local_files_only=False):
            for path in () if local_files_only else folder.iterdir():
                if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, cached)
            return str(cached)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return cached

    cached = tmp_path / COMMIT
    cached.mkdir()
    return serve


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"eos_token_id": 99}, "eos_token_id"),
        ({"intermediate_size": 2**40}, "smaller --model"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(tiny, serve, changes, cause):
    cached = serve(tiny("llama", **changes)[0])
    with pytest.raises(InputError, match=cause):
        base(encoder_of(f"refused/{cause}").source)
    assert not list(cached.glob("model*"))


def test_only_the_shards_in_the_index_are_fetched(tiny, serve):
    folder, weights = tiny("llama")
    (folder / "model.safetensors").rename(folder / "model_old.safetensors")
    shard(folder, doubled(weights), ["a.safetensors", "b.safetensors"])
    cached = serve(folder)
    np.testing.assert_array_equal(base(encoder_of("org/sharded").source)[HEAD], 2 * weights[HEAD])
    assert sorted(path.stem for path in cached.glob("*.safetensors")) == ["a", "b"]

    stored = {"source": ["org/sharded", COMMIT], "length": 12, "has_prompts": False}
    old = TextEncoder.from_json(stored)
    assert encoder_of("org/sharded", COMMIT, old) == old
    np.testing.assert_array_equal(base(old.source)[HEAD], weights[HEAD])


def test_the_refusal_of_a_gated_model_names_the_token(monkeypatch):
    def download(*args, **keywords):
        response = types.SimpleNamespace(headers={}, request=None)
        raise huggingface_hub.errors.GatedRepoError("401", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match=r"is gated\. Accept its terms .* HF_TOKEN"):
        hub.pin("org/gated")


def test_new_rows_that_are_cut_get_a_warning():
    dataset = types.SimpleNamespace(train=texts(("", "abc"), ("", "abcdefgh"), ("abcdefgh", "a")))
    encoder = TextEncoder(None, 4)
    assert encoder.extended(dataset, np.array([1, 2])) == encoder
    assert not encoder.review(dataset, np.array([0]))
    (warning,) = encoder.review(dataset, np.array([0, 1, 2]))
    assert "2 of 3 new examples are cut at --max_tokens=4, 1 of them within" in warning
