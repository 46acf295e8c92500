"""evaluate, score and compare."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pegasus_jax.cli import console, decoding_flags, flags
from pegasus_jax.cli.flags import Commands, Options, Parser
from pegasus_jax.errors import require

if TYPE_CHECKING:
    from pegasus_jax.evaluation.comparison import OwnMetrics
    from pegasus_jax.evaluation.prediction_files import Places

_REFERENCES_HELP = "files that hold the references, joined by `id` or else in order"


def add_commands(commands: Commands) -> None:
    parser = flags.add_command(commands, evaluate)
    decoding_flags.add_decoding(parser)
    flags.add_data(parser)
    parser.add_argument("--split", metavar="S", help="of --task (default: test, else validation)")
    parser.add_argument("--limit", type=flags.positive, metavar="N", help="only the first examples")
    parser.add_argument(
        "--references",
        choices=("raw", "cut"),
        default="raw",
        help="cut: tokenized and cut to the target length, as in the paper (default: raw)",
    )
    text = "for predictions, scores and a report; an interrupted evaluation goes on there"
    parser.add_argument("--out", metavar="DIR", help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace another one in --out")
    text = "score the data even if the checkpoint was fine-tuned on most of it"
    parser.add_argument("--allow-trained", action="store_true", help=text)

    parser = flags.add_command(commands, score)
    text = "rows with `prediction`, `reference` and perhaps `document`; or an evaluation's folder"
    parser.add_argument("file", metavar="FILE", help=text)
    parser.add_argument("references", nargs="*", metavar="REFERENCES", help=_REFERENCES_HELP)
    _add_scoring(parser)

    parser = flags.add_command(commands, compare)
    text = "evaluations' folders, or files as `score` takes them; each is set against the first"
    parser.add_argument("systems", nargs="+", metavar="PREDICTIONS", help=text)
    many: dict[str, Any] = {"action": "append", "default": [], "metavar": "FILE"}
    parser.add_argument("--references", help=_REFERENCES_HELP, **many)
    _add_scoring(parser)


def _add_scoring(parser: Parser) -> None:
    text = (
        "an ISO 639 code; any but en keeps every letter (default: the evaluation's; else en, or "
        "und if most of the references' letters are outside a to z)"
    )
    parser.add_argument("--language", metavar="CODE", help=text)
    parser.add_argument("--prediction-field", metavar="NAME", help="(default: prediction)")
    text = "repeat it for several (default: reference, or a list in `references`)"
    parser.add_argument("--reference-field", action="append", metavar="NAME", help=text)
    parser.add_argument("--input-field", metavar="NAME", help="(default: document)")
    flags.add_check(parser)
    parser.add_argument("--task", metavar="NAME", help="add this task's own metrics")
    text = "a .py file or a module that registers the task"
    parser.add_argument("--module", action="append", default=[], metavar="FILE", help=text)
    flags.add_encoding(parser)
    parser.add_argument("--report", metavar="FILE", help="write an HTML report")
    flags.add_json(parser)


def evaluate(options: Options) -> None:
    """Summarize a split or files with references, score the result, and write a report."""
    unfinished = None if options.overwrite else options.out
    checkpoint, run, load_writer = decoding_flags.open_model(options, unfinished)

    from pegasus_jax.evaluation import evaluator

    scores = evaluator.evaluate(
        checkpoint,
        load_writer,
        run.data,
        objective=run.objective,
        split=options.split,
        limit=options.limit,
        references=options.references,
        out=options.out or None,
        overwrite=options.overwrite,
        allow_trained=options.allow_trained,
        is_language_given="Data.language" in run.bound,
        checker=decoding_flags.open_checker(options, run),
    )
    _show(scores, as_json=options.json)


def score(options: Options) -> None:
    """Score saved predictions against their references."""
    from pegasus_jax.evaluation import scores

    write_report, metrics = _report_writer(options, [options.file]), _own_metrics(options)
    given = scores.read_predictions(options.file, _places(options)).with_language(options.language)
    own = metrics(list(given.rows)) if metrics else {}
    if checker := decoding_flags.open_checker(options):
        given = given.checked_by(checker)
    scored = scores.score(given)
    source = scored.setup.source if scored.setup else options.file
    write_report(lambda report: report.render(scored, source, own))
    _show(scored.scores | ({"task_metrics": own} if own else {}), as_json=options.json)


def compare(options: Options) -> None:
    """Tell whether systems differ in their scores by more than chance."""
    from pegasus_jax.evaluation import comparison, scores

    write_report, metrics = _report_writer(options, options.systems), _own_metrics(options)
    given, places = dict[str, scores.Predictions](), _places(options)
    for number, name in enumerate(options.systems, 1):
        label = f"{name} ({number})" if name in given else name
        given[label] = scores.read_predictions(name, places, is_for_others=True)
    checker = decoding_flags.open_checker(options)
    found = comparison.compare(given, options.language, checker, metrics)
    write_report(lambda report: report.render_comparison(found))
    if options.json:
        console.show_json(found.as_json())
    else:
        _show_differences(found.as_json(), list(found.differences[0]))


def _places(options: Options) -> "Places":
    from pegasus_jax.evaluation.prediction_files import Places

    return Places(
        tuple(options.references),
        options.prediction_field,
        tuple(options.reference_field or ()),
        options.input_field,
        options.encoding,
    )


def _own_metrics(options: Options) -> "OwnMetrics | None":
    if options.task is None:
        require(not options.module, "--module is for a task's own metrics. Name it with --task.")
        return None

    from pegasus_jax.evaluation.task_metrics import metrics_of_task

    return metrics_of_task(options.task, options.module).of_rows


def _report_writer(
    options: Options, inputs: Sequence[str]
) -> Callable[[Callable[[Any], bytes]], None]:
    """Refuses a file in the way before anything is scored."""
    if not options.report:
        return lambda render: None

    from pegasus_jax.evaluation import report, results
    from pegasus_jax.runtime import paths
    from pegasus_jax.store.guard import require_ours

    file = paths.as_path(options.report)
    require_ours(file, results.is_report, "a report by pegasus-jax", "--report")

    def write(render: Callable[[Any], bytes]) -> None:
        paths.make_folder(file.parent)
        mode = paths.narrowest_mode(paths.expand([*inputs, *options.references]), file.parent)
        paths.write_bytes(file, render(report), mode=mode)

    return write


def _show_differences(found: Mapping[str, Any], names: Sequence[str]) -> None:
    from pegasus_jax.metrics.intervals import p_text

    first, *others = found["systems"]
    for system in others:
        console.show(f"{system} against {first}\n")
        table = [["", "first", "this", "difference", "95% interval", "p"]]
        for name in names:
            means, own = found[name]["scores"], found[name]["against_first"][system]
            ends = " to ".join(f"{end:+.2f}" for end in own["interval"] or ())
            cells = f"{own['difference']:+.2f}", ends, p_text(own["adjusted_p"])
            table.append([name, *(f"{means[each]:.2f}" for each in (first, system)), *cells])
        _show_table(table)
        console.show("")
    adjusted = f", adjusted for {len(others)} comparisons by Holm's method" * (len(others) > 1)
    console.show(f"Examples: {found['examples']:,}. p is of a paired t-test{adjusted}.")


def _show_table(table: Sequence[Sequence[str]]) -> None:
    first, *widths = (max(map(len, x)) for x in itertools.zip_longest(*table, fillvalue=""))
    for name, *cells in table:
        padded = (f"  {cell:>{max(width, 14)}}" for cell, width in zip(cells, widths, strict=False))
        console.show((name.ljust(first) + "".join(padded)).rstrip())


def _show(scores: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:
        console.show_json(scores)
        return
    if "tasks" in scores:
        for index, (name, own) in enumerate(scores["tasks"].items()):
            console.show("\n" * bool(index) + f"Task {name}")
            _show(own, as_json=False)
        return
    rest = dict(scores)
    intervals, references, method = map(rest.pop, ("intervals", "references", "method"))
    examples, lead = rest.pop("examples"), rest.pop("lead", None)
    trained, others = rest.pop("trained_on", 0), rest.pop("without_trained", None)
    systems = {"predictions": scores} | ({"not trained on": others} if others else {})
    headings = [cell for name in systems for cell in (name, "95% interval")]
    table = [["", *headings, f"lead-{lead['sentences']}" if lead else ""]]
    for name in (*intervals, "bleu"):
        del rest[name]
        cells = [cell for each in systems.values() for cell in _with_interval(each, name)]
        table.append([name, *cells, console.as_text(lead[name]) if name in (lead or ()) else ""])
    style = [
        [name, console.as_text(rest.pop(name)), console.as_text(value)]
        for name, value in references.items()
    ]
    style += [
        [name, console.as_text(rest.pop(name))] for name in ("support", "doubtful") if name in rest
    ]
    own = {f"task: {name}": value for name, value in rest.pop("task_metrics", {}).items()}
    table += [
        [console.printable(name), console.as_text(value)] for name, value in (rest | own).items()
    ]
    _show_table([*table, [""], ["", "predictions", "references"], *style])
    words = "stemmed" if method["stemming"] else f"not stemmed ({method['language']})"
    split = "" if method["sentences"] == "lines" else "; a text of one line is split"
    console.show(
        f"\nExamples: {examples:,}. References: {method['references']}. "
        f"ROUGE: {words}, with lines as sentences{split}."
    )
    if trained:
        remainder = f' "not trained on" scores the other {others["examples"]:,}.' if others else ""
        console.show(f"The checkpoint was fine-tuned on {trained:,} of these examples.{remainder}")


def _with_interval(scores: Mapping[str, Any], name: str) -> tuple[str, str]:
    ends = scores["intervals"].get(name)
    return console.as_text(scores[name]), f"{ends[0]:.2f} to {ends[1]:.2f}" if ends else ""
