"""Text: a language model learns each row's `text`, which may follow a `prompt` or be a chat.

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
from fedjax_unlearn.data import chats, templates
from fedjax_unlearn.data import text as texts
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples
from fedjax_unlearn.data.population import Forgotten, Population
from fedjax_unlearn.data.sources import Source
from fedjax_unlearn.data.tokens import Tokenized, Tokenizer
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
_LONGEST_CHAT_BY_DEFAULT = 1024
# Clients train side by side until a step has about this many tokens. They share the base's weights,
# so the products with those get wider, and each token has a row of logits.
_TOKENS_ON_A_CPU = 512
_TOKENS_ELSEWHERE = 8192
# An audit's report shows so many completions, of so many tokens each.
_COMPLETIONS_SHOWN = 4
_TOKENS_SHOWN = 64


@dataclasses.dataclass(frozen=True)
class TextEncoder(Tokenizer, Encoder):
    """Turns text into the inputs and labels of `tasks.NEXT_TOKEN`.

    Attributes:
        length: The positions of an example. A longer text is cut, and a shorter text is padded.
        has_prompts: Whether a text follows a prompt, after a space.
        template: Lays out the chats, if the data holds chats.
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
    template: templates.Template | None = None

    @property
    def task(self) -> str:
        return "next_token"

    @classmethod
    def read(cls, source: Source) -> Dataset | None:
        if not isinstance(source.content, TextTable):
            return None
        if source.columns.text_column:
            origin = source.path or source.dataset
            return texts.from_table(source.content, source.columns, origin, source.reading)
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
        encoder = cls(source, options.max_tokens or 0, template=stored.template if stored else None)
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
        """Notes whether there are prompts or chats and, without a length, takes the longest.

        Args:
            examples: Some of the data's examples, as they were read.
        """
        encoder = self._laying_out(examples)
        encoder = dataclasses.replace(encoder, has_prompts=any(examples.inputs["prompt"]))
        if self.length:
            return encoder
        longest = max(len(one.tokens) - 1 for one in encoder.tokenized(examples))
        limit = _LONGEST_CHAT_BY_DEFAULT if encoder.template else _LONGEST_BY_DEFAULT
        return dataclasses.replace(encoder, length=min(-(-longest // 8) * 8, limit, self.context))

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "TextEncoder":
        return self._laying_out(dataset.train)

    def require_fit(self, dataset: Dataset, rows: np.ndarray, remedy: str = "") -> None:
        self._require_layout(dataset.train)

    def tokenized(self, examples: Examples) -> list[Tokenized]:
        self._require_layout(examples)
        if self.template is None:
            return super().tokenized(examples)
        found = []
        for chat in examples.inputs["text"]:
            try:
                found.append(self.chat_tokens(self.template, chat.turns))
            except InputError as error:
                raise InputError(f"{chat.place}: {error}") from error
        return found

    def encode(self, examples: Examples, dataset: Any = None) -> Examples:
        # Padding carries no loss.
        tokens = np.zeros((len(examples.labels), self.length + 1), np.int32)
        counts = np.zeros(tokens.shape, bool)
        for row, one in enumerate(self.tokenized(examples)):
            tokens[row, : len(one.tokens)] = one.tokens[: self.length + 1]
            counts[row, : len(one.tokens)] = one.counts[: self.length + 1]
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
        if self.template is None:
            del stored["template"]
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
        template = None
        if "template" in stored:
            jinja, tokens = stored["template"]
            template = templates.Template(jinja, tuple(map(tuple, tokens)))
        return cls(source, stored["length"], stored["has_prompts"], template)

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
        # A held-out chat that cannot be laid out is refused before any training.
        for some in (examples, population.dataset.test, population.dataset.validation):
            if some is not None and (self.template or texts.holds_chats(some)):
                self.tokenized(some)
        what = "chats" if self.template else "texts"
        log.info(f"Read {len(examples.labels):,} {what} of {len(population.owners):,} clients.")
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
        continued = functools.partial(self._continued, served.options, served.model, served.state)
        if self.template:
            return continued(self.request_tokens(self.template, _turns_of(prompt)), count)
        if not self.has_prompts:
            return continued(self.tokens_of([prompt])[0], count)
        # Training saw a prompt's last spaces, or else one space, as the start of its text.
        is_verbatim = served.reading >= texts.VERBATIM_READING
        kept = prompt.rstrip(" ") if is_verbatim else prompt.strip()
        added = continued(self.tokens_of([kept])[0], count)
        is_indented = is_verbatim and (kept[-1:].isspace() or added[1:2].isspace())
        spaces = prompt[len(kept) :] if is_indented else " "
        return added.removeprefix(spaces)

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
            start = counted[0] if self.has_prompts or self.template else counted[len(counted) // 2]
            # Of a chat, only the first answer is shown.
            stop = start + np.append(labels[row, start - 1 :], -1).argmin()
            prompt = inputs["tokens"][row, :start].tolist()
            text = inputs["tokens"][row, start:stop].tolist()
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
        stops = self.chat_stops(self.template) if self.template else self.stops
        added = next_token.generate(self._decoder(options), params, tokens, count, stops)
        # Some tokenizers drop the space at the start of what they decode.
        return self.text_of([*tokens, *added])[len(self.text_of(tokens)) :]

    def _laying_out(self, examples: Examples) -> "TextEncoder":
        """This encoder with its model's template, if the examples are chats."""
        if self.template or not texts.holds_chats(examples):
            return self
        template = templates.of_model(self.source) if self.source else templates.PLAIN
        return dataclasses.replace(self, template=template)

    def _require_layout(self, examples: Examples) -> None:
        if len(examples.labels) and texts.holds_chats(examples) != bool(self.template):
            now, then = ("plain text", "chats") if self.template else ("chats", "plain text")
            raise InputError(
                f"The data holds {now}, and this run trains on {then}. Lay both out alike."
            )

    def _decoder(self, options: ModelOptions) -> Decoder:
        if self.source is None:
            return next_token.small_decoder(self.vocabulary, self.length, options.hidden)
        return Decoder(checkpoints.architecture(self.source), options.lora_rank)

    def _sizes(self, examples: Examples) -> np.ndarray:
        """`[n, 2]`, the number of tokens before each example's first loss, and in all."""
        found = self.tokenized(examples)
        return np.array([([*counts, True].index(True), len(counts)) for _, counts in found])

    def _cuts(self, sizes: np.ndarray, what: str) -> list[str]:
        """A warning, if any examples of these `_sizes` are cut."""
        # An example that loses only the token that ends it has lost nothing of its text.
        cut = np.sum(sizes[:, 1] - bool(self.stops) > self.length + 1)
        idle = np.sum(sizes[:, 0] > self.length)
        text = f"{cut:,} of {len(sizes):,} {what} are cut at --max_tokens={self.length}"
        return [f"{text}{f', {idle:,} of them within the prompt' * bool(idle)}."] * bool(cut)


def _turns_of(prompt: str) -> Sequence[chats.Turn]:
    """A prompt is the user's turn, unless it spells a whole chat."""
    try:
        found = chats.parse(prompt)
    except InputError as error:
        raise InputError(f"--prompt {error}") from error
    return found.turns if isinstance(found, chats.Chat) else [chats.Turn(chats.USER, found)]


# The cache is small, since each entry keeps a pretrained model's weights in memory.
@functools.lru_cache(maxsize=2)
def _model(decoder: Decoder, source: hub.Pretrained | None, dtype: str, start: Start) -> Model:
    found = adapters.computing_in(dtype, next_token.as_model(decoder))
    return start.applied_to(checkpoints.with_base(found, source) if source else found)
