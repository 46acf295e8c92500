import os
import shutil
from pathlib import Path

import pytest

from pegasus_jax.checkpoints.checkpoint import seal, unseal
from pegasus_jax.config import parsing
from pegasus_jax.errors import UserError
from pegasus_jax.runtime import paths
from pegasus_jax.studies.sweep import planning
from pegasus_jax.studies.sweep.study import Study
from tests.jobs import MODEL
from tests.studies.sweep.support import SAVED, stages_of
from tests.texts import documents, write_rows

SHIPPED = sorted(
    file.stem
    for file in parsing.GIN_FOLDER.glob("studies/*.gin")
    if not file.stem.endswith(("_scale", "_arms", "_bart"))  # The manual's test plans the last.
)
ALL = {"vocab", "pretrain", "finetune", "evaluate"}


def changed(before, after):
    return {kind for kind in before if before[kind] != after[kind]}


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.medium
def test_every_shipped_study_resolves_to_arms_that_differ(bench, name):
    files = [f"studies/{name}.gin"]
    wanted = Study(files).config
    sources = dict.fromkeys(wanted.tasks, bench.splits)
    sources |= {"news": bench.corpus, "c4": write_rows(bench.folder / "c4.jsonl", documents(9, 5))}
    bindings = [
        f"Data.sources = {sources}",
        "pretrain/Data.mixture = {}",
        f"Study.sizes = {[size for size in wanted.sizes if size in (0, 10, 'all')]}",
        "Study.launch_flags = ['--shared-filesystem']",
    ]
    study = Study(files, bindings)
    cells = planning.plan(study, bench.workdir)
    pretrained = [arm for arm in map(study.arm, wanted.arms) if arm.pretrain and not arm.start_from]
    stages = stages_of(cells)
    assert len(stages["pretrain"]) == len(pretrained)
    assert len(stages["vocab"]) == (len(wanted.arms) if "vocabulary" in name else 1)
    assert (cells[0].trials[0][0].tests[0].parent.tpu is None) == (
        name.endswith("_laptop") or name.startswith("aeslc")
    )
    # As the paper does. On AESLC, an e-mail's principal sentences score less than its opening.
    trials = [trial for cell in cells for row in cell.trials for trial in row]
    tuned = [test.parent for t in trials for test in t.tests if test.parent.kind == "finetune"]
    assert {stage.run.data.long_documents for stage in tuned} == {"cut"}


FIRST = "vocab-b1d89ef4a778 pretrain-0d7772026e14 finetune-f78407ec57c3 evaluate-c944b860352c"
SECOND = "vocab-b1d89ef4a778 pretrain-9645d6fc0f70 finetune-496c7c3d1272 evaluate-227d92e8112a"
ONE_ARM = "Study.arms = ['gaps']", "lead/Arm.label = 'a'", "scratch/Arm.label = 'b'"
GIVEN = "Model.hidden_size = 8", "Model.ffn_size = 16", f"gaps/Training.init_from = '{SAVED.path}'"


def found_among(names, bench, *bindings):
    for name in names.split():
        (bench.workdir / "stages" / name).mkdir(parents=True, exist_ok=True)
    return set.union(*stages_of(bench.plan(*ONE_ARM, *bindings)).values())


@pytest.mark.parametrize(
    ("names", "bindings"),
    [
        (FIRST, ()),
        (SECOND, ()),
        ("pretrain-6ad474b813cf finetune-4d42fc431a48 evaluate-01810cca3018", GIVEN),
        (
            "finetune-d9fd4fd44d4c evaluate-35b830a27c06 evaluate-dda79913876a",
            (*GIVEN, "gaps/Arm.pretrain = False", "Study.sizes = [0, 'all']"),
        ),
    ],
)
def test_the_stages_that_a_release_named_are_found(bench, caplog, names, bindings):
    """Otherwise a stored sweep would train everything again. Those releases gave these names."""
    assert found_among(names, bench, *bindings) == set(names.split())
    assert caplog.text.count("first release's sentence rules") == (names == FIRST)


@pytest.fixture
def sources(bench):
    """A checkpoint of each later family, as a release stored it. The study takes its model."""
    bench.file.write_text(bench.file.read_text().replace(MODEL, ""))
    blocks = Path(shutil.copytree(SAVED.path, bench.folder / "blocks"))
    file = blocks / "about" / "checkpoint.json"
    facts = unseal(file.read_bytes(), file)
    facts["model"] |= {"block_size": 8, "global_tokens": 4}
    file.write_bytes(seal(facts))
    stored = Path(__file__).parents[2] / "release_2" / "stored"
    return {"bart": stored / "bart", "bart_run": stored / "bart_run", "pegasus_x": blocks}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("bart", "pretrain-186dac405dd1 finetune-2a1857ced6ec evaluate-712fe7716e84"),
        ("bart", "finetune-ab58489c1bdc evaluate-0a14de2c5585 evaluate-2c1c8a2e1033"),
        ("bart_run", "finetune-8028fa4a0887 evaluate-adf0cc84eec5 evaluate-ebf651e1895c"),
        ("pegasus_x", "pretrain-fc460d4a9475 finetune-cc2006cc47af evaluate-6d8c3aba25f4"),
        ("pegasus_x", "finetune-789d5d5bfec3 evaluate-b834ff4e6573 evaluate-b8951ca4e295"),
    ],
)
def test_released_stages_that_start_from_another_family_are_found(bench, sources, source, names):
    """The second release gave these names."""
    bindings = [f"gaps/Training.init_from = '{sources[source]}'"]
    if "pretrain" not in names:
        bindings += ["gaps/Arm.pretrain = False", "Study.sizes = [0, 'all']"]
    assert found_among(names, bench, *bindings) == set(names.split())


def test_a_stage_is_checked_with_the_model_that_it_inherits(bench, sources):
    long, bart = (f"gaps/Training.init_from = '{sources[name]}'" for name in ("pegasus_x", "bart"))
    # Alone, it would be refused for want of a Model.block_size.
    bench.plan(*ONE_ARM, long, "Model.global_tokens = 4")
    longer = "pretrain/Model.learned_positions = 2048", "finetune/Data.input_length = 2048"
    bench.plan(*ONE_ARM, "Model.family = 'bart'", *longer)
    for bindings, message in (
        ((long, "finetune/Data.pack = True"), "cannot be exact with Model.block_size"),
        ((bart, "finetune/Data.input_length = 4096"), "has learned only"),
        ((bart, "finetune/Model.family = 'pegasus'"), "Model.family differs"),
    ):
        with pytest.raises(UserError, match=message):
            bench.plan(*ONE_ARM, *bindings)


def test_a_model_for_long_documents_is_scored_at_the_lengths_that_it_was_trained_at(bench):
    lines = bench.file.read_text().splitlines(keepends=True)
    bench.file.write_text("".join(line for line in lines if "_length" not in line))
    (cell,) = bench.plan(*ONE_ARM, "Model.chunk_size = 64")
    scored = cell.trials[0][0].tests[0].settings
    assert (scored["Data.input_length"], scored["Decoding.max_length"]) == (16_384, 256)


def test_a_family_brings_its_defaults_to_a_study(bench):
    family = "pretrain/Model.family = 'pegasus_x'", "Model.global_tokens = 4"
    cells = bench.plan(*family, "finetune/Model.family = 'pegasus_x'")
    assert changed(stages_of(bench.plan()), stages_of(cells)) == ALL - {"vocab"}
    warm, _, cold = (cell.trials[0][0].tests[0].parent for cell in bench.plan(*family))
    assert warm.parent.settings["Model.family"] == cold.settings["Model.family"] == "pegasus_x"


def test_it_says_so_if_no_trained_stage_is_reused(bench, caplog):
    planned = found_among("", bench)
    found_among("pretrain-000000000000", bench)
    assert caplog.text.count("all are trained anew") == 1
    found_among(" ".join(planned), bench)
    assert caplog.text.count("all are trained anew") == 1


def test_a_released_stage_is_found_after_its_parents_are_deleted(bench):
    assert "evaluate-227d92e8112a" in found_among("evaluate-227d92e8112a", bench)


def test_stages_of_the_first_sentence_rules_do_not_follow_one_of_the_second(bench):
    found = found_among(f"{FIRST} pretrain-9645d6fc0f70", bench)
    assert found & {*FIRST.split(), *SECOND.split()} == set(SECOND.split()[:2])


def test_the_first_token_is_left_to_the_model_unless_the_study_binds_it(bench):
    def forced(*bindings):
        return bench.plan(*bindings)[0].trials[0][0].tests[0].settings.get("Decoding.force_start")

    assert forced() is None
    assert forced("evaluate/Decoding.force_start = False") is False


def test_arms_seeds_and_sizes_share_what_they_can(bench):
    cells = bench.plan("Study.seeds = [0, 1]", "Study.sizes = [0, 10, 'all']")
    counts = {kind: len(names) for kind, names in stages_of(cells).items()}
    assert counts == {"vocab": 1, "pretrain": 2, "finetune": 12, "evaluate": 14}
    each = stages_of(bench.plan("Study.seeds = [0, 1]", "Study.pretrain_each_seed = True"))
    assert len(each["pretrain"]) == 4
    assert each["pretrain"] > stages_of(cells)["pretrain"]


@pytest.mark.parametrize(
    ("binding", "kinds"),
    [
        ("gaps/Arm.label = 'Other'", set()),
        ("Checkpoints.keep = 1", set()),
        ("Step.dropout = 0.1", set()),  # Its default.
        ("Decoding.alpha = 0.6", set()),  # Greedy.
        ("Decoding.beam_size = 2", {"evaluate"}),
        ("evaluate/Decoding.min_length = 2", {"evaluate"}),
        ("Study.test_limit = 5", {"evaluate"}),
        ("Decoding.min_length = 2", {"finetune", "evaluate"}),
        ("finetune/Step.label_smoothing = 0.0", {"finetune", "evaluate"}),
        ("finetune/Optimizer.learning_rate = 0.01", {"finetune", "evaluate"}),  # Else derived.
        ("Objective.gap_ratio = 0.5", ALL - {"vocab"}),
        ("Data.vocab_type = 'bpe'", ALL),
        ("Data.vocab_pieces = 61", ALL),
        ("Data.vocab_lowercase = True", ALL),
    ],
)
def test_a_change_reaches_only_the_stages_that_it_affects(bench, binding, kinds):
    assert changed(stages_of(bench.plan()), stages_of(bench.plan(binding))) == kinds


def test_validating_by_beam_ties_the_fine_tuning_to_the_decoding(bench):
    searching = "finetune/Training.greedy_validation = False"
    narrow, wide = (stages_of(bench.plan(searching, f"Decoding.beam_size = {n}")) for n in (2, 3))
    assert changed(narrow, wide) == {"finetune", "evaluate"}


def test_data_counts_by_its_content_and_not_its_place(bench):
    before = stages_of(bench.plan())
    moved = shutil.copy(bench.corpus, bench.folder / "moved.jsonl")
    sources = {"news": str(moved), "topics": bench.splits}
    assert stages_of(bench.plan(f"Data.sources = {sources}")) == before
    for file, kinds in (
        (bench.splits["test"], {"evaluate"}),
        (bench.splits["validation"], {"finetune", "evaluate"}),
        (bench.corpus, ALL),
    ):
        Path(file).write_text(Path(file).read_text().replace("The", "One", 1))
        after = stages_of(bench.plan())
        assert changed(before, after) == kinds
        before = after


def test_a_task_that_is_left_out_is_not_taken_for_a_corpus(bench):
    sources = {"mine": bench.corpus, "topics": bench.splits, "other": bench.splits}
    given = ("pretrain/Data.task = None", "other/Training.steps = 1", f"Data.sources = {sources}")
    pretraining = bench.plan(*given)[0].trials[0][0].tests[0].parent.parent
    assert pretraining.settings["Data.sources"] == {"mine": bench.corpus}


def test_narrow_scopes_win_and_the_command_line_wins_over_files(bench):
    with bench.file.open("a") as file:
        file.write("STEPS = 3\nn10/Training.steps = %STEPS\nlead/n10/Training.steps = 2\n")

    def steps(*more):
        cells = bench.plan(
            "Study.sizes = [10, 'all']", "Study.arms = ['gaps', 'lead', 'scratch']", *more
        )
        return [cell.trials[0][0].tests[0].parent.settings["Training.steps"] for cell in cells]

    assert steps() == [3, 8, 2, 8, 3, 8]
    assert steps("finetune/Training.steps = 5") == [5] * 6


def test_an_arm_without_pre_training_has_the_same_model_and_vocabulary(bench):
    cells = bench.plan("pretrain/Model.start_token = 'zero'", "Study.sizes = [10]")
    warm, cold = (cell.trials[0][0].tests[0].parent for cell in (cells[0], cells[2]))
    assert cold.parent is warm.parent.parent
    assert cold.settings["Model.start_token"] == "zero"
    assert cold.settings["Data.train_split"] == "train[:10]"
    assert "Training.init_from" not in cold.settings


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Stdy.seeds = [1]", "Did you mean 'Study'"),
        ("Study.arm = ['a']", "Did you mean 'Study.arms'"),
        ("Study.arms = ['gaps', 'scratch']", "scope lead.*needs an Arm.label"),
        ("Study.arms = ['gaps', 'lead', 'scratch', 'other']", "nothing is bound"),
        ("Study.arms = ['pretrain']", "cannot name an arm"),
        ("Study.seeds = [1, 1]", "each once"),
        ("Study.seeds = [-1]", "seed is -1"),
        ("Study.sizes = [41]", "only 40 training examples"),
        ("Study.tasks = ['xsun']", "Did you mean 'xsum'"),
        ("Study.tasks = ['c4_news']", "c4 is a corpus"),
        ("Study.baseline = 'led'", "Did you mean 'lead'"),
        ("finetun/Training.steps = 1", "Did you mean 'finetune'"),
        ("pretrain/topics/Training.steps = 1", "would be ignored"),
        ("finetune/Arm.pretrain = False", "would be ignored"),
        ("lead/Objective.gap_ratio = 2", "In arm lead.*between 0 and 1"),
        ("finetune/Model.ffn_size = 64", "differs between pre-training and fine-tuning"),
        ("Stage.choices = {'Step.seed': [1, 2]}", "cannot choose"),
        ("Stage.choices = {'Optimizer.learning_rate': [0.1, -1]}", "above 0"),
        ("Stage.choices = {'Decoding.top_k': [5]}", "only to sampling"),
        ("scratch/Stage.recipes = ['runs/bass.gin']", "no gin file"),
        ("topics/Data.input_field = 'body'", "body"),
        ("gaps/Arm.paper = 'Leed'", "Did you mean 'Lead'"),
        ("pretrain/Hardware.tpu = 'v5e-8'", "a pod cannot see"),
        ("pretrain/Hardware.tpu = 'v5e-16'", "multiple of 16"),
    ],
)
def test_a_wrong_study_is_refused_before_anything_is_written(bench, binding, message):
    with pytest.raises(UserError, match=message):
        bench.run(binding)
    assert not bench.workdir.exists()


def test_wrong_data_is_refused(bench):
    for sources, message in (
        ({"topics": bench.splits | {"validation": bench.splits["test"]}}, "also training or valid"),
        ({"topics": bench.splits["train"]}, "no test split"),
        ({"topics": bench.splits | {"test": "gone.jsonl"}}, "does not exist"),
        ({"topics": bench.splits, "nwes": bench.corpus}, "Did you mean 'news'"),
    ):
        with pytest.raises(UserError, match=message):
            bench.plan(f"Data.sources = { {'news': bench.corpus} | sources }")


def test_a_vocabulary_from_outside_does_not_collapse_an_ablation(bench, vocab_file, monkeypatch):
    arms = ("gaps/pretrain/Stage.recipes = ['objectives/lead.gin']", "lead/Data.vocab_type = 'bpe'")
    before = stages_of(bench.plan(*arms))
    assert len(before["vocab"]) == 2
    monkeypatch.setenv("PEGASUS_VOCAB", str(vocab_file))
    assert stages_of(bench.plan(*arms)) == before
    with pytest.raises(UserError, match="gaps and lead would be one and the same run"):
        bench.plan(*arms, f"Data.vocab = '{vocab_file}'")


def test_an_unbound_batch_is_fixed_by_the_study_and_not_by_the_machine(bench):
    bench.file.write_text(bench.file.read_text().replace("Training.batch_size = 8", ""))

    def batches(*bindings):
        tuned = bench.plan(*bindings)[0].trials[0][0].tests[0].parent
        return [stage.decisive["Training.batch_size"] for stage in (tuned.parent, tuned)]

    assert batches("finetune/Step.microbatches = 2") == [8, 16]
    pod = ("pretrain/Hardware.tpu = 'v5e-16'", "Study.launch_flags = ['--shared-filesystem']")
    assert batches(*pod, "finetune/Training.batch_size = 4") == [128, 4]


@pytest.mark.parametrize("size", [1 << 10, 1 << 31])
def test_an_unfinished_corpus_is_refused_whatever_its_size(bench, size):
    (folder := bench.folder / "prepared").mkdir()
    os.truncate(write_rows(folder / "train-00000-of-00002.jsonl", documents(9)), size)
    (folder / "_corpus.json").write_text('{"format": 1, "finished": false}')
    with pytest.raises(UserError, match="is an unfinished corpus"):
        bench.plan(f"Data.sources = { {'news': str(folder), 'topics': bench.splits} }")


def test_a_work_directory_inside_the_data_is_refused(bench):
    (folder := bench.folder / "texts").mkdir()
    write_rows(folder / "a.jsonl", documents(9))
    bench.workdir = paths.as_path(folder / "sweep")
    with pytest.raises(UserError, match="is inside the input"):
        bench.plan(f"Data.sources = { {'news': str(folder), 'topics': bench.splits} }")


def test_the_gap_ratios_are_the_papers():
    study = Study(["studies/gap_ratio.gin"])
    ratios = [study.gin_inputs([arm])[1]["Objective.gap_ratio"] for arm in study.config.arms]
    assert ratios == [0.15, 0.3, 0.45, 0.5, 0.6, 0.75]
