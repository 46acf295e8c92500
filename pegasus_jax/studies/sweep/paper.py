"""The paper's figures (arXiv:1912.08777) for the system that an arm names in Arm.paper."""

from pegasus_jax.errors import require, suggest
from pegasus_jax.evaluation import paper as main_table
from pegasus_jax.evaluation.results import Setup
from pegasus_jax.studies.sweep.study import Size

_ABLATION_TASKS = ("xsum", "cnn_dailymail", "wikihow", "reddit_tifu")
# R1/R2/RL on each. BASE, on C4, with a gap ratio of 30%, decoded greedily.
_OBJECTIVES = {
    "Random": "39.28/16.23/31.21 41.80/18.91/38.88 36.27/15.47/29.67 24.04/6.01/18.47",
    "Lead": "39.22/16.12/31.09 41.70/18.78/38.85 35.30/14.79/28.85 23.48/5.78/18.00",
    "Ind-Orig": "39.79/16.58/31.70 41.79/18.81/38.93 36.58/15.64/30.01 24.36/6.09/18.75",
    "Ind-Uniq": "39.50/16.41/31.41 41.79/18.83/38.94 36.26/15.47/29.69 24.10/5.98/18.41",
    "Seq-Orig": "39.22/16.27/31.11 41.88/18.89/39.02 36.39/15.57/29.74 24.09/6.15/18.55",
    "Seq-Uniq": "39.50/16.39/31.40 41.98/19.03/39.11 36.69/15.61/29.95 24.25/6.17/18.67",
    "MLM solely": "37.22/14.48/29.62 39.33/17.34/36.65 32.20/13.19/27.05 21.00/3.96/16.27",
    "MLM Ind-Orig": "39.08/16.21/31.20 41.48/18.70/38.63 35.99/15.29/29.57 24.19/6.16/18.70",
}
_LOW_RESOURCE_SYSTEM = "PEGASUS-LARGE, HugeNews"
_AESLC_ROUGE_1 = {0: 10.35, 10: 11.97, 100: 16.05, 1000: 28.58, 10_000: 36.47}


def check_system(system: str | None) -> None:
    known = [*_OBJECTIVES, *main_table.rows("xsum")]
    require(
        system in (None, *known),
        f"Arm.paper is {system!r}, for which there are no figures. {suggest(str(system), known)}",
    )


def figures(system: str | None, size: Size, setup: Setup) -> dict[str, float]:
    """By ROUGE type. Nothing unless the paper has that task and size, and all of it was scored."""
    if system is None or setup.limit is not None:
        return {}
    if size != "all":
        is_known = (system, setup.task) == (_LOW_RESOURCE_SYSTEM, "aeslc")
        return {"rouge1": _AESLC_ROUGE_1[size]} if is_known and size in _AESLC_ROUGE_1 else {}
    if system in _OBJECTIVES and setup.task in _ABLATION_TASKS:
        scores = _OBJECTIVES[system].split()[_ABLATION_TASKS.index(setup.task)].split("/")
        types = ("rouge1", "rouge2", main_table.rouge_l_variant(setup.task))
        return dict(zip(types, map(float, scores), strict=True))
    return main_table.rows(setup.task).get(system, {})


def caveats(system: str | None, setup: Setup) -> list[str]:
    found, beam = main_table.caveats(setup, setup.language), setup.decoding["beam_size"]
    # On these tasks the main table repeats the ablation's row for Ind-Orig.
    is_ablation = system in (*_OBJECTIVES, "PEGASUS-BASE") and setup.task in _ABLATION_TASKS
    if not is_ablation:
        return found
    greedy = [f"It has a beam of {beam}; the paper's ablations are greedy."] * (beam > 1)
    return [caveat for caveat in found if "beam" not in caveat] + greedy
