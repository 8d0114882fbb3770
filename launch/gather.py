"""Prints a sweep's results as a table of means and spreads.

Points that are not finished are left out, and named in a warning.
"""

from collections.abc import Collection, Iterable, Sequence

from absl import flags

from fedjax_unlearn._internal.errors import InputError, name_some
from launch import measures, options, sweep
from launch.measures import Record

# Shown by default, where a sweep has any of them.
_HEADLINE = (
    "retained_loss",
    "forgotten_loss",
    "unknown_loss",
    "accuracy",
    "rmse",
    "backdoor_success",
    "gap_closed",
    "distance_ratio",
)
_COST = ("cost.seconds", "cost.example_gradients", "cost.bytes_sent", "cost.bytes_stored")


def define_flags(values: flags.FlagValues) -> None:
    options.define_folder(values)
    text = "The measures to show, or 'all'. By default, the main measures."
    flags.DEFINE_list("metrics", [], text, flag_values=values)
    flags.DEFINE_list("over", "seed", "The axes to average over.", flag_values=values)
    text = "LABEL=A,B keeps only the rows with those values, as in --where=stage=forgotten."
    flags.DEFINE_multi_string("where", [], text, flag_values=values)
    text = "The sample standard deviation, or the standard error of the mean."
    flags.DEFINE_enum("spread", "std", ["std", "sem"], text, flag_values=values)
    flags.DEFINE_enum("format", "text", ["text", "csv", "latex"], "The layout.", flag_values=values)
    options.define_count(values, "digits", 3, "Decimals, in text and LaTeX.", 0)


def execute(values: flags.FlagValues, command: Sequence[str]) -> int:
    from launch import summary  # pandas is slow to import, and --help does not need it.

    points = sweep.load(options.folder(values))
    finished = [point for point in points if point.finished]
    if not finished:
        raise InputError(f'No point of {values.sweep} is finished. "status" shows their states.')
    left = [point.name for point in points if not point.finished]
    if left:
        options.note(f"Warning: not finished, and so left out: {name_some(left, 4)}.")
    records = [record for point in finished for record in measures.read_records(point)]
    if values["over"].present:
        _require_known("over", values.over, finished[0].spec.values)
    for condition in values.where:
        records = _select(records, condition)
    table = summary.summarise(
        records, values.over, _metrics(records, values.metrics), values.spread
    )
    print(getattr(summary, f"as_{values.format}")(table, values.digits))
    return 0


def _select(records: Sequence[Record], condition: str) -> list[Record]:
    label, _, text = condition.partition("=")
    _require_known("where", [label], {key: None for one in records for key in one.labels})
    present = dict.fromkeys(one.labels[label] for one in records if label in one.labels)
    wanted = [text] if text in present else text.split(",")
    _require_known("where", wanted, present)
    return [one for one in records if one.labels.get(label) in wanted]


def _metrics(records: Sequence[Record], asked: Sequence[str]) -> list[str]:
    known = list(dict.fromkeys(name for one in records for name in one.measures))
    if not known:
        raise InputError("The points of this sweep measured nothing.")
    if not asked:
        main = [name for name in _HEADLINE if name in known]
        return [*main, *(name for name in _COST if name in known)] if main else known
    if asked == ["all"]:
        return known
    _require_known("metrics", asked, known)
    return list(dict.fromkeys(asked))


def _require_known(flag: str, names: Iterable[str], known: Collection[str]) -> None:
    unknown = [name for name in names if name not in known]
    if unknown:
        choices = name_some(known, 40) or "none"
        raise InputError(f"--{flag} has {name_some(unknown)}, and this sweep has {choices}.")
