"""`Encoder`: all that a run needs to know about a kind of data, from the file to the export.

An encoder holds what is fitted to the data before training, such as classes, scales and
vocabularies. Fitting is training too, so an encoder sees only the retained clients' rows.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from fedjax_unlearn._internal import hub
from fedjax_unlearn._internal.errors import InputError
from fedjax_unlearn.data.dataset import Columns, Dataset, Examples
from fedjax_unlearn.data.population import Forgotten, Population
from fedjax_unlearn.data.sources import Source
from fedjax_unlearn.federated import Model, ServerState
from fedjax_unlearn.federated.model import evaluate
from fedjax_unlearn.models import adapters
from fedjax_unlearn.models.pretrained import Start
from fedjax_unlearn.models.refitting import Affine, Picks, Shapes, positions


class ModelOptions(NamedTuple):
    """The run's options that shape its model. `model` is a built-in name, or a user's factory."""

    model: Any = "mlp"
    hidden: tuple[int, ...] = ()
    compute_dtype: str = "float32"
    pretrained: hub.Pretrained | None = None
    lora_rank: int = 8
    max_tokens: int | None = None


class Fitting(NamedTuple):
    """What an encoder is fitted for.

    Attributes:
        options: The model's options.
        task: The value of `--task`, or `None` if the labels are to decide.
        is_strict: Whether a cell that fits no type is an error. When a leaver's rows have gone it
            is too late to correct a cell, and the column is read as well as it can be.
        stored: The run's present encoder, if a new one must read a pretrained model the same way.
        later_rows: Rows that join later, whose classes the model needs outputs for too.
        typing_rows: The fitted rows with their clients' held-out rows, which the types must suit.
    """

    options: ModelOptions = ModelOptions()
    task: str | None = None
    is_strict: bool = True
    stored: Any = None
    later_rows: np.ndarray | None = None
    typing_rows: np.ndarray | None = None


class Served(NamedTuple):
    """A trained model, with what a kind may need to predict with it or to export it.

    Attributes:
        model: The model.
        state: Its parameters and statistics.
        options: The model's options.
        columns: What the columns of the run's data mean.
        reading: The number of the rules by which the run reads files.
        clients: The ids of the clients in training.
        forgotten: The ids of the clients that have been forgotten.
        population_fn: Reads the run's data. Most kinds predict without it.
    """

    model: Model
    state: ServerState
    options: ModelOptions
    columns: Columns
    reading: int
    clients: Sequence[str]
    forgotten: Collection[str]
    population_fn: Callable[[], Population]


class Encoder(abc.ABC):
    """A kind of data. The class reads and fits it, and an instance is the fitted encoder.

    A subclass is a frozen dataclass, since encoders are compared and are the keys of caches. It
    defines `kind`, `read`, `fit`, `encode` and `network`, and `encode_inputs` to predict. The other
    methods have defaults.

    Attributes:
        kind: The name under which the encoder is stored, and the `kind` of its data sets.
        defaults: Options of `train` that this kind has unless they are given.
        own_options: The options that have an effect on this kind and not on every kind.
        classes: The label behind each output, or `None` if the outputs are no classes.
        mean: A regression model's outputs are `mean + scale * network`.
        scale: See `mean`.
        length: The number of predictions in one example, such as the tokens of a text.
        has_rate_loss: Whether scores include RateLoss, over some examples of each client.
        refits_exactly: Whether clients would have trained alike under a refitted encoder.

    Examples:
        >>> from fedjax_unlearn import kinds
        >>> dataset = kinds.load({"x": np.eye(3), "y": [7, 9, 7]})
        >>> encoder = kinds.named(dataset.kind).fit(dataset, np.arange(3), Fitting())
        >>> encoder.classes, encoder.encode(dataset.train).labels.tolist()
        ((7, 9), [0, 1, 0])
    """

    kind: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]] = {}
    own_options: ClassVar[tuple[str, ...]] = ()
    has_rate_loss: ClassVar[bool] = False
    refits_exactly: ClassVar[bool] = False
    classes: tuple[Any, ...] | None = None
    mean: float = 0.0
    scale: float = 1.0
    length: int = 1

    @property
    def task(self) -> Any:
        """The name of what the model predicts: `classification`, `regression` or `next_token`."""
        return "regression" if self.classes is None else "classification"

    @property
    def num_outputs(self) -> int:
        """The number of classes, or else 1."""
        return len(self.classes or [0])

    # Reading, fitting and storing.

    @classmethod
    @abc.abstractmethod
    def read(cls, source: Source) -> Dataset | None:
        """Reads a data set, or gives `None` if the source is of another kind.

        Args:
            source: The value of `--dataset`. Its `content` is the file as a table or as arrays, and
                a kind with another format reads its `path`.
        """

    @classmethod
    def require_options(cls, options: Mapping[str, Any]) -> None:
        """Refuses options of a new run that do not suit this kind.

        Args:
            options: All the options of `train`, by name.
        """
        if takes_text(options["model"]):
            raise InputError(
                f"--model={options['model']} takes text. Name its column with --text_column."
            )

    @classmethod
    @abc.abstractmethod
    def fit(cls, dataset: Dataset, rows: np.ndarray, fitting: Fitting) -> "Encoder":
        """Fits an encoder to some training rows, and to no others.

        Args:
            dataset: The data.
            rows: `[n]` positions among the data's training examples.
            fitting: What the encoder is for.
        """

    @classmethod
    def fit_public(
        cls, dataset_fn: Callable[[], Dataset], fitting: Fitting, columns: Columns
    ) -> "Encoder | None":
        """Makes an encoder that owes nothing to the clients, as private training needs.

        Args:
            dataset_fn: Reads the public rows, or refuses if the run has none.
            fitting: What the encoder is for.
            columns: What the data's columns mean.
        """
        dataset = dataset_fn()
        return cls.fit(dataset, np.arange(len(dataset.train.labels)), fitting)

    @abc.abstractmethod
    def encode(self, examples: Examples, dataset: Any = None) -> Examples:
        """Converts examples to the model's inputs and labels, even those of a leaver.

        Args:
            examples: Some of a data set's examples, as they were read.
            dataset: That data set, for a kind whose examples point into side tables.
        """

    def extended(self, dataset: Dataset, rows: np.ndarray) -> "Encoder":
        """Gives the encoder for rows that join a run. Only vocabularies can grow.

        Args:
            dataset: The data.
            rows: `[n]` positions among the data's training examples.
        """
        return self

    def require_fit(self, dataset: Dataset, rows: np.ndarray, remedy: str = "") -> None:  # noqa: B027
        """Refuses rows that the model could not train on, such as those of a new class.

        Args:
            dataset: The data.
            rows: `[n]` positions in its training examples.
            remedy: What the message advises for a new class.
        """

    def to_json(self) -> dict[str, Any]:
        """The encoder as plain data."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields} | {"kind": self.kind}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Restores an encoder of this kind.

        Args:
            stored: The result of `to_json`, after a trip through JSON.
        """
        names = stored.keys() & {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        lists = {key: tuple(stored[key]) for key in names if isinstance(stored[key], list)}
        return cls(**{key: stored[key] for key in names} | lists)

    # The model.

    @abc.abstractmethod
    def network(self, options: ModelOptions) -> Model:
        """Builds the model that takes this encoder's inputs.

        Args:
            options: The model's options.
        """

    def model(self, options: ModelOptions, start: Start) -> Model:
        """Builds the `network` in the run's precision, scale and starting weights.

        Args:
            options: The model's options.
            start: The starting weights, and what is frozen.
        """
        return _model(self, options, start)

    def placement(self, batch_size: int, chunk_size: int | None) -> dict[str, Any]:
        """Gives any keywords of `Federation` that say where clients train.

        Args:
            batch_size: Examples in a local step.
            chunk_size: Clients that train side by side, if the user has chosen a number.
        """
        return {}

    def transferable(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Picks the parameters of another run that mean the same in this run.

        Args:
            arrays: The content of `--init_from`, by path.
        """
        return arrays

    # What a user is told.

    def example_size(self, dataset: Dataset) -> int:
        """Counts the floats that one example takes in a step. It may refuse too large data.

        Args:
            dataset: The data.
        """
        return 1

    def describe(self, population: Population, clients: Sequence[str]) -> list[str]:
        """Logs what a new run has read, and returns any warnings.

        Args:
            population: The data, by client.
            clients: The ids of the clients that train.
        """
        return []

    def review(self, dataset: Dataset, rows: np.ndarray) -> list[str]:
        """Returns warnings about rows that `update` adds or changes. It may refuse them too.

        Args:
            dataset: The data.
            rows: `[n]` positions among the data's training examples.
        """
        return []

    def changes_from(self, before: Self) -> list[str]:
        """Says what this refitted encoder reads differently, apart from its scales.

        Args:
            before: The encoder that the model was trained with.
        """
        return []

    # Carrying a model over to a refitted encoder; see `models.refitting`.

    def padded_like(self, before: Self) -> Self:
        """This refitted encoder, with blank entries where those keep the model's old shapes.

        A model whose shapes stay needs no compiling after a request.

        Args:
            before: The encoder that the model was trained with.
        """
        return self

    def kept_entries(self, before: Self, old: Shapes, new: Shapes) -> Picks | None:
        """Picks the parameters' entries that stay, or gives `None` if the model needs new ones.

        Args:
            before: The encoder that the model was trained with.
            old: The shapes of the parameters under `before`, by path.
            new: Their shapes under this encoder.
        """
        if before.classes == self.classes:
            return {}
        kept = positions(before.classes or (), self.classes or ())
        if (kept < 0).any():
            return None
        sizes = (before.num_outputs,), (len(kept),)
        changed = (path for path in old if old[path] != new[path])
        return {path: (-1, kept) for path in changed if (old[path][-1:], new[path][-1:]) == sizes}

    def input_map(self, before: Self, raw: Examples) -> Affine | None:
        """Expresses the old inputs by the new ones, or gives `None` if they are the same.

        Args:
            before: The encoder that the model was trained with.
            raw: Some retained examples, as they were read.
        """
        return None

    def kept_outputs(self, before: Self, outputs: np.ndarray) -> np.ndarray:
        """Picks the old model's outputs that the new model has too.

        Args:
            before: The encoder that the model was trained with.
            outputs: `[n, ...]`, under that encoder.
        """
        if not self.classes:
            return outputs
        return outputs[:, positions(before.classes or (), self.classes)]

    # Using a trained model.

    def encode_inputs(self, inputs: Any, reading: int) -> Any:
        """Converts what a user gives to `predict` to the model's inputs.

        Args:
            inputs: Such as an array, a DataFrame or the path of a file.
            reading: The number of the rules to read by. A run keeps the rules that it started with.
        """
        raise InputError(f"A run on {self.kind} does not predict.")

    def predict(self, served: Served, inputs: Any) -> np.ndarray:
        """Gives class probabilities `[n, classes]`, or values `[n]`.

        Args:
            served: The trained model.
            inputs: As for `encode_inputs`.
        """
        encoded = self.encode_inputs(inputs, served.reading)
        size = len(jax.tree.leaves(encoded)[0])
        labels = np.zeros(size, np.float32 if self.classes is None else np.int32)
        found, _ = evaluate(served.model, served.state.params, served.state.stats, encoded, labels)
        if self.classes is None:
            return found.reshape(size)
        return np.asarray(jax.jit(jax.nn.softmax)(found))

    def recommend(self, served: Served, user: str, count: int) -> list[dict[str, Any]]:
        """Gives the `item`, `title` and predicted `rating` of a user's best unrated items.

        Args:
            served: The trained model.
            user: The user's id.
            count: How many items to give.
        """
        raise InputError(f"This run's model is {served.options.model}, not a recommender.")

    def generate(self, served: Served, prompt: str, count: int) -> str:
        """Continues a prompt with the likeliest tokens.

        Args:
            served: The trained model.
            prompt: The start of a text.
            count: The most tokens to add.
        """
        raise InputError('This run was not trained on text. Use "predict".')

    def export(self, served: Served, folder: Path) -> None:
        """Writes a folder that serves the model without the run.

        Args:
            served: The trained model.
            folder: Where to write.
        """
        raise InputError(f"A run on {self.kind} exports no folder. Use --output=F.npz.")

    @classmethod
    def predict_exported(
        cls, about: Mapping[str, Any], call_fn: Callable[[Any], np.ndarray], inputs: Any
    ) -> np.ndarray:
        """Predicts as `predict` does, with the program that `export` wrote.

        Args:
            about: The content of the export's `model.json`.
            call_fn: Runs the exported program on `[n, ...]` inputs.
            inputs: As for `encode_inputs`.
        """
        return call_fn(cls.from_json(about["encoder"]).encode_inputs(inputs, about["reading"]))

    @classmethod
    def recommend_exported(
        cls,
        about: Mapping[str, Any],
        call_fn: Callable[[Any], np.ndarray],
        user: str,
        count: int,
        seen: Collection[str],
    ) -> list[dict[str, Any]]:
        """Recommends as `recommend` does, with the program that `export` wrote.

        Args:
            about: The content of the export's `model.json`.
            call_fn: Runs the exported program on `[n, ...]` inputs.
            user: The user's id.
            count: How many items to give.
            seen: The ids of items to leave out.
        """
        raise InputError("The exported model is not a recommender.")

    def evidence(
        self, options: ModelOptions, models: Mapping[str, Any], gone: Forgotten, board: Any
    ) -> tuple[dict[str, Any] | None, dict[str, dict[str, Any]]]:
        """Gives this kind's own part of an audit, and further measures of each model.

        Args:
            options: The model's options.
            models: A federation and a state, for each of `model`, `nothing` and `retrained`.
            gone: The forgotten examples.
            board: The audit's `Scoreboard`.
        """
        return None, {}


def takes_text(model: str) -> bool:
    """Whether a model is a language model.

    Args:
        model: A value of `--model`.
    """
    return model == "transformer" or model.startswith(hub.PREFIX)


@functools.lru_cache(maxsize=16)
def _model(encoder: Encoder, options: ModelOptions, start: Start) -> Model:
    """Cached, so that equal options give the same functions, and nothing is compiled again."""
    model = adapters.scaled(encoder.network(options), encoder.mean, encoder.scale)
    return start.applied_to(adapters.computing_in(options.compute_dtype, model))
