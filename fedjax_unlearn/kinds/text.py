"""Text: a language model learns each row's `text`, which may follow a `prompt`.

The model is a small transformer on bytes, or adapters on a pretrained model with its tokenizer.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import numpy as np

from fedjax_unlearn._internal import hosts, hub, outputs
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data import text as texts
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples
from fedjax_unlearn.data.population import Forgotten, Population
from fedjax_unlearn.data.sources import Source
from fedjax_unlearn.federated import Model, ServerState, client_mesh
from fedjax_unlearn.kinds import exporting
from fedjax_unlearn.kinds.encoder import Encoder, Fitting, ModelOptions, Served, takes_text
from fedjax_unlearn.models import adapters
from fedjax_unlearn.models.language import checkpoints, configs, next_token
from fedjax_unlearn.models.language.transformers import Decoder
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.models.refitting import Picks, Shapes
from fedjax_unlearn.tables import TextTable

log = logging.getLogger(__name__)

_LONGEST_BY_DEFAULT = 256
# Clients train side by side until a step has about this many tokens. They share the base's weights,
# so the products with those get wider, and each token has a row of logits.
_TOKENS_ON_A_CPU = 512
_TOKENS_ELSEWHERE = 8192
# An audit's report shows so many completions, of so many tokens each.
_COMPLETIONS_SHOWN = 4
_TOKENS_SHOWN = 64


@dataclasses.dataclass(frozen=True)
class TextEncoder(texts.Tokenizer, Encoder):
    """Turns text into the inputs and labels of `tasks.NEXT_TOKEN`.

    Attributes:
        length: The positions of an example. A longer text is cut, and a shorter text is padded.
        has_prompts: Whether a text follows a prompt, after a space.
    """

    kind: ClassVar[str] = "text"
    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "transformer",
        "hidden": (128, 128),
        "batch_size": 8,
        "client_optimizer": "adam",
        "client_lr": 3e-3,
        "compress_history": True,
    }
    own_options: ClassVar[tuple[str, ...]] = ("client_column", "max_tokens")
    refits_exactly: ClassVar[bool] = True
    length: int = 0
    has_prompts: bool = False

    @property
    def task(self) -> str:
        return "next_token"

    @classmethod
    def read(cls, source: Source) -> Dataset | None:
        if not isinstance(source.content, TextTable):
            return None
        if source.columns.text_column:
            return texts.from_table(source.content, source.columns)
        if source.columns.prompt_column:
            raise InputError("--prompt_column needs --text_column, for what follows the prompt.")
        return None

    @classmethod
    def require_options(cls, options: Mapping[str, Any]) -> None:
        if not takes_text(options["model"]):
            raise InputError(
                f"--model={options['model']} does not take text. Use transformer or hf:NAME."
            )
        for flag in ("selection", "label_noise", "backdoor_clients"):
            if options[flag] and options[flag] != "none":
                raise InputError(f"--{flag} is not for text. Leave it out.")
        if options["public_dataset"] is not None:
            raise InputError("Text needs no --public_dataset: --max_tokens says all that it would.")

    @classmethod
    def unfitted(cls, options: ModelOptions, stored: "TextEncoder | None" = None) -> "TextEncoder":
        """Gives the tokenizer, once the model is known to take its tokens and so many of them.

        Args:
            options: The model's options.
            stored: The run's present encoder, whose way of reading a pretrained model is kept.
        """
        source = options.pretrained
        if source:
            source = stored.source if stored else hub.pin(source.name, source.revision)
        encoder = cls(source, options.max_tokens or 0)
        if source:
            encoder.require_tokens_under(configs.configured(source).vocabulary)
        if encoder.length > encoder.context:
            raise InputError(
                f"--max_tokens is {encoder.length}, and the model takes {encoder.context}."
            )
        return encoder

    @classmethod
    def fit(cls, dataset: Dataset, rows: np.ndarray, fitting: Fitting) -> "TextEncoder":
        return cls.unfitted(fitting.options, fitting.stored).fitted(dataset.train.take(rows))

    @classmethod
    def fit_public(
        cls, dataset_fn: Callable[[], Dataset], fitting: Fitting, columns: Columns
    ) -> "TextEncoder":
        encoder = cls.unfitted(fitting.options)
        length = encoder.length or min(_LONGEST_BY_DEFAULT, encoder.context)
        return dataclasses.replace(encoder, length=length, has_prompts=bool(columns.prompt_column))

    def fitted(self, examples: Examples) -> "TextEncoder":
        """Notes whether there are prompts and, without a length, takes the longest, up to 256.

        Args:
            examples: Some of the data's examples, as they were read.
        """
        encoder = dataclasses.replace(self, has_prompts=any(examples.inputs["prompt"]))
        if self.length:
            return encoder
        longest = max(len(prompt) + len(text) - 1 for prompt, text in encoder.pairs(examples))
        length = min(-(-longest // 8) * 8, _LONGEST_BY_DEFAULT, self.context)
        return dataclasses.replace(encoder, length=length)

    def encode(self, examples: Examples, dataset: Any = None) -> Examples:
        # Neither a prompt nor padding carries a loss.
        tokens = np.zeros((len(examples.labels), self.length + 1), np.int32)
        counts = np.zeros(tokens.shape, bool)
        for row, (prompt, text) in enumerate(self.pairs(examples)):
            whole = [*prompt, *text][: self.length + 1]
            tokens[row, : len(whole)] = whole
            counts[row, len(prompt) : len(whole)] = True
        mask = counts[:, 1:]
        inputs = {"tokens": tokens, "mask": mask}
        return Examples(inputs, np.where(mask, tokens[:, 1:], -1).astype(np.int32))

    def warnings(self, examples: Examples) -> list[str]:
        """Warns of texts that are cut, and refuses if no text has a token left to learn.

        Args:
            examples: The training examples, as they were read.
        """
        sizes = self._sizes(examples)
        if (sizes[:, 0] > self.length).all():
            raise InputError(f"Every prompt fills --max_tokens={self.length}. Raise it.")
        return self._cuts(sizes, "examples")

    def to_json(self) -> dict[str, Any]:
        stored = super().to_json()
        if self.source is None:
            return stored
        name, revision, reading = self.source
        stored["source"] = [name, revision]
        return stored if reading == hub.FIRST_READING else stored | {"reading": reading}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        source = None
        if stored["source"]:
            name, revision = stored["source"]
            source = hub.Pretrained(name, revision, stored.get("reading", hub.FIRST_READING))
        return cls(source, stored["length"], stored["has_prompts"])

    def network(self, options: ModelOptions) -> Model:
        return next_token.as_model(self._decoder(options))

    def model(self, options: ModelOptions, start: Start) -> Model:
        return _model(self._decoder(options), self.source, options.compute_dtype, start)

    def placement(self, batch_size: int, chunk_size: int | None) -> dict[str, Any]:
        is_cpu = jax.default_backend() == "cpu"
        if is_cpu and self.source is None:
            return {}
        tokens = _TOKENS_ON_A_CPU if is_cpu else _TOKENS_ELSEWHERE
        width = chunk_size or max(1, tokens // (batch_size * self.length))
        # One CPU device spreads products so large over all the cores, and holds the base once.
        is_alone = is_cpu and not hosts.are_several()
        return {"chunk_size": width, "mesh": client_mesh(jax.devices()[:1]) if is_alone else None}

    def example_size(self, dataset: Dataset) -> int:
        return self.length * (self.vocabulary + self.length)  # Logits and attention.

    def describe(self, population: Population, clients: Sequence[str]) -> list[str]:
        examples = population.dataset.train
        log.info(f"Read {len(examples.labels):,} texts of {len(population.owners):,} clients.")
        return self.warnings(examples.take(population.rows_of(clients, "train")))

    def review(self, dataset: Dataset, rows: np.ndarray) -> list[str]:
        cuts = self._cuts(self._sizes(dataset.train.take(rows)), "new examples")
        return [f"{warning} Only a new run can have a larger --max_tokens." for warning in cuts]

    def kept_entries(self, before: Self, old: Shapes, new: Shapes) -> Picks | None:
        if self.length > before.length:
            return None
        # Only the embeddings of positions can have become fewer.
        return {path: (0, np.arange(new[path][0])) for path in old if old[path] != new[path]}

    def kept_outputs(self, before: Self, outputs: np.ndarray) -> np.ndarray:
        return outputs[..., : self.length]

    def encode_inputs(self, inputs: Any, reading: int) -> Any:
        raise InputError('This run was trained on text. Use "generate".')

    def generate(self, served: Served, prompt: str, count: int) -> str:
        if count < 1:
            raise InputError(f"--max_new_tokens is {count}; it must be 1 or more.")
        # Training saw prompts without stray spaces, and a space before each text.
        (tokens,) = self.tokens_of([prompt.strip() if self.has_prompts else prompt])
        added = self._continued(served.options, served.model, served.state, tokens, count)
        return added.removeprefix(" " * self.has_prompts)

    def export(self, served: Served, folder: Path) -> None:
        if self.source is None:
            raise InputError("Of text, only adapters go to a folder. Use --output=F.npz.")
        arrays = exporting.parameters(served.model, served.state, adapters_only=True)
        files = checkpoints.adapter_files(self._decoder(served.options), self.source, arrays)
        outputs.write_folder(folder, files)

    def evidence(
        self, options: ModelOptions, models: Mapping[str, Any], gone: Forgotten, board: Any
    ) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        from fedjax_unlearn.evaluation.relearning import relearning  # Only an audit needs it.

        curves: dict[str, Any] = {}
        measures = {}
        for name, trained in models.items():
            curves[name] = relearning(trained, *board.group(trained[0], "forgotten"))
            measures[name] = {
                "min_k_auc": board.min_k_auc(trained),
                "relearnt_loss": (curves[name] or [None])[-1],
            }
        completions = self._completions(options, models, gone)
        return {
            "relearning": curves if curves["model"] else None,
            "completions": completions,
        }, measures

    def _completions(
        self, options: ModelOptions, models: Mapping[str, Any], gone: Forgotten
    ) -> list[dict[str, str]]:
        """A few forgotten texts, each with every model's continuation of its prompt."""
        sample = gone.sample("train", self)
        inputs, labels = sample.examples
        # Each leaver's first text comes before anyone's second.
        turns = np.arange(len(sample.owners)) - np.searchsorted(sample.owners, sample.owners)
        rows = [row for row in np.argsort(turns, kind="stable") if (labels[row] >= 0).any()]
        completions = []
        for row in rows[:_COMPLETIONS_SHOWN]:
            counted = 1 + np.flatnonzero(labels[row] >= 0)
            # A text with no prompt is prompted by its first half.
            start = counted[0] if self.has_prompts else counted[len(counted) // 2]
            prompt = inputs["tokens"][row, :start].tolist()
            text = inputs["tokens"][row, start : counted[-1] + 1].tolist()
            count = min(len(text), _TOKENS_SHOWN)
            client = sample.clients[sample.owners[row]]
            shown = {"client": client, "prompt": self.text_of(prompt), "text": self.text_of(text)}
            for name, (federation, state) in models.items():
                encoder = federation.backend.encoder
                shown[name] = encoder._continued(options, federation.model, state, prompt, count)
            completions.append(shown)
        return completions

    def _continued(
        self, options: ModelOptions, model: Model, state: ServerState, tokens: list[int], count: int
    ) -> str:
        """The text that a model adds to some tokens."""
        params = model.whole(state.params)
        added = next_token.generate(self._decoder(options), params, tokens, count, self.stops)
        # Some tokenizers drop the space at the start of what they decode.
        return self.text_of([*tokens, *added])[len(self.text_of(tokens)) :]

    def _decoder(self, options: ModelOptions) -> Decoder:
        if self.source is None:
            return next_token.small_decoder(self.vocabulary, self.length, options.hidden)
        return Decoder(checkpoints.architecture(self.source), options.lora_rank)

    def _sizes(self, examples: Examples) -> np.ndarray:
        """`[n, 2]`, the number of tokens in each prompt and in each text."""
        return np.array([list(map(len, pair)) for pair in self.pairs(examples)])

    def _cuts(self, sizes: np.ndarray, what: str) -> list[str]:
        """A warning, if any examples of these `_sizes` are cut."""
        # An example that loses only the token that ends it has lost nothing of its text.
        cut = np.sum(sizes.sum(1) - bool(self.stops) > self.length + 1)
        idle = np.sum(sizes[:, 0] > self.length)
        text = f"{cut:,} of {len(sizes):,} {what} are cut at --max_tokens={self.length}"
        return [f"{text}{f', {idle:,} of them within the prompt' * bool(idle)}."] * bool(cut)


# The cache is small, since each entry keeps a pretrained model's weights in memory.
@functools.lru_cache(maxsize=2)
def _model(decoder: Decoder, source: hub.Pretrained | None, dtype: str, start: Start) -> Model:
    found = adapters.computing_in(dtype, next_token.as_model(decoder))
    return start.applied_to(checkpoints.with_base(found, source) if source else found)
