import contextlib
import csv
import io
import shlex
import shutil
import signal
from pathlib import Path

import matplotlib.image
import pytest
import scipy.stats

from pegasus_jax.api.settings import gin_inputs
from pegasus_jax.checkpoints.checkpoint import seal, unseal
from pegasus_jax.cli.main import build_parser
from pegasus_jax.config import parsing
from pegasus_jax.errors import UserError
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.store import lease
from tests.studies.sweep.support import edit_json, save_checkpoint
from tests.texts import OBSTACLES, assert_refused, put_in_the_way

ONE_ARM = ("Study.arms = ['gaps']", "lead/Arm.label = 'L'", "scratch/Arm.label = 'S'")
CHOICES = "Stage.choices = {'Optimizer.learning_rate': [0.1, 0.2], 'Decoding.beam_size': [1, 2]}"


def rate(stage):
    return stage.parent.settings["Optimizer.learning_rate"]


def test_nothing_runs_twice_and_a_change_reruns_only_its_own(bench):
    bench.run()
    assert bench.kinds().count("pretrain") == 2
    table = bench.read("results.md")
    bench.run()
    assert (bench.ran, bench.read("results.md")) == ([], table)
    bench.run("lead/finetune/Training.steps = 9")
    assert bench.kinds() == ["finetune", "evaluate"]
    tuned = list(bench.workdir.glob("stages/finetune-*"))
    assert len(tuned) == 4
    for folder in tuned:
        shutil.rmtree(folder)  # Checkpoints that nothing needs any more may go.
    bench.run()
    assert bench.ran == []


def test_a_kill_leaves_no_stale_table_and_resumes_to_the_same(bench):
    bench.run(*ONE_ARM, CHOICES)
    expected, count = bench.read("results.csv"), len(bench.ran)
    for done in range(1, count, 2):
        shutil.rmtree(bench.workdir / "stages")
        bench.status_of = lambda stage, done=done: 1 // (len(bench.ran) <= done) - 1
        with pytest.raises(ZeroDivisionError):
            bench.run(*ONE_ARM, CHOICES)
        assert "to do" in bench.read("results.md")
        assert not (bench.workdir / "topics.png").exists()
        bench.status_of = lambda stage: 0
        bench.run(*ONE_ARM, CHOICES)
        assert (len(bench.ran), bench.read("results.csv")) == (count - done, expected)


def test_validation_chooses_and_only_the_choice_sees_the_test(bench):
    def is_right(stage, index):
        merit = (rate(stage) == 0.2) * 4 + stage.settings["Decoding.beam_size"]
        return index < (merit if stage.flags["--split"] == "validation" else 12 - merit)

    bench.is_right = is_right
    row = bench.run(*ONE_ARM, CHOICES, "Study.seeds = [0, 1]")["gaps", "all"]
    assert row.chosen == "learning_rate 0.2, beam_size 2"
    assert row.scores["rouge1"].mean == 50
    tests = [stage for stage in bench.ran if stage.flags.get("--split") == "test"]
    assert [(rate(t), t.parent.settings["Step.seed"]) for t in tests] == [(0.2, 0), (0.2, 1)]
    assert bench.kinds().count("finetune") == 3


def test_a_failed_candidate_is_passed_over_and_named(bench):
    bench.status_of = lambda stage: int(stage.settings.get("Optimizer.learning_rate") == 0.1)
    row = bench.run(*ONE_ARM, CHOICES)["gaps", "all"]
    assert row.chosen.startswith("learning_rate 0.2")
    assert "Not chosen from" in bench.read("results.md")
    assert len(bench.scheduler.obstacles("failed")) == 1


def test_a_failed_arm_is_reported_once_and_the_others_go_on(bench):
    bench.status_of = lambda stage: -9 * (stage.settings.get("Objective.strategy") == "lead")
    rows = bench.run("Study.sizes = [10, 'all']")
    assert [row.state for row in rows.values()] == ["done"] * 2 + ["failed"] * 2 + ["done"] * 2
    assert bench.kinds().count("pretrain") == 2
    (failure,) = bench.scheduler.obstacles("failed")
    assert f"signal 9; see {failure.stage.log}" in bench.read("results.csv")
    bench.status_of = lambda stage: 0
    assert bench.run("Study.sizes = [10, 'all']")["lead", 10].state == "done"


@pytest.mark.parametrize("status", [75, -signal.SIGTERM])
def test_a_stop_is_no_failure_and_starts_nothing_more(bench, status):
    bench.status_of = lambda stage: status * (stage.kind == "finetune")
    assert {row.state for row in bench.run().values()} == {"to do"}
    assert bench.kinds() == ["vocab", "pretrain", "finetune"]
    assert bench.scheduler.is_stopped
    assert not bench.scheduler.obstacles("failed")


def test_zero_examples_need_a_trained_decoder(bench):
    mlm = "lead/pretrain/Stage.recipes = ['objectives/mlm.gin']"
    rows = bench.run("Study.sizes = [0]", "Study.seeds = [0, 1]", mlm)
    assert [row.state for row in rows.values()] == ["done", "not applicable", "not applicable"]
    assert bench.kinds() == ["vocab", "pretrain", "evaluate"]
    assert bench.ran[-1].settings["Decoding.max_length"] == 24


def test_pod_stages_are_printed_when_ready_and_collected_later(bench):
    pods = ("Hardware.tpu = 'v5e-8'", "Study.launch_flags = ['--shared-filesystem', '--zone=z']")
    for kind in ("pretrain", "finetune", "evaluate"):
        assert bench.run(*ONE_ARM, *pods)["gaps", "all"].state == "waiting"
        (waiting,) = bench.scheduler.obstacles("waiting")
        program, *words = shlex.split(waiting.stage.shell_command(bench.study.config.launch_flags))
        start = ["pegasus-jax", kind] if kind == "evaluate" else ["pegasus-jax", "pod", kind]
        assert [program, *words][: len(start)] == start
        options = build_parser().parse_args(words)
        options.gin_overrides = []
        loaded = parsing.load(*gin_inputs(options))
        assert loaded.data.input_length == 48
        if kind == "finetune":
            assert loaded.training.init_from == str(waiting.stage.parent.folder)
        bench.finish(waiting.stage)
    assert bench.run(*ONE_ARM, *pods)["gaps", "all"].state == "done"
    assert bench.ran == []


def test_a_result_made_otherwise_or_damaged_is_not_reported(bench):
    (test,) = bench.run(*ONE_ARM)["gaps", "all"].tests
    (test.folder / "predictions.jsonl").write_text("")
    bench.run(*ONE_ARM)
    assert [stage.folder for stage in bench.ran] == [test.folder]
    edit_json(test.folder / "evaluation.json", lambda facts: facts["decoding"].update(beam_size=4))
    row = bench.run(*ONE_ARM)["gaps", "all"]
    assert (row.state, row.scores) == ("failed", {})
    assert "made with Decoding.beam_size 4, not 1" in row.notes[0]


def test_a_score_of_weights_that_were_since_replaced_is_not_reported(bench):
    (test,) = bench.run(*ONE_ARM)["gaps", "all"].tests
    file = open_checkpoint(test.parent.folder).path / "about" / "checkpoint.json"
    file.write_bytes(seal(unseal(file.read_bytes(), file) | {"checksums": {"weights/a": 1}}))
    row = bench.run(*ONE_ARM)["gaps", "all"]
    assert (row.state, row.scores) == ("failed", {})
    assert "made with other weights" in row.notes[0]


@pytest.fixture
def finetuning(bench):
    """A fine-tuning stage of 8 steps that has saved nothing yet."""
    bench.status_of = lambda stage: 75 * (stage.kind == "finetune")
    bench.run(*ONE_ARM)
    bench.status_of = lambda stage: 0
    return bench.ran[-1]


@pytest.mark.parametrize("state", ["finished", "short", "unvalidated", "damaged"])
def test_training_goes_on_until_its_last_step_is_saved_and_validated(bench, finetuning, state):
    how = {"short": {"step": 7}, "unvalidated": {"unvalidated": {"step": 8}}}
    saved = save_checkpoint(finetuning, **how.get(state, {}))
    if state == "damaged":
        (saved / "about" / "checkpoint.json").write_text("{")
    assert bench.run(*ONE_ARM)["gaps", "all"].state == "done"
    assert bench.kinds() == ["finetune"] * (state != "finished") + ["evaluate"]


def test_a_model_trained_with_other_settings_is_not_evaluated(bench, finetuning):
    save_checkpoint(finetuning, "Training.batch_size = 16")
    row = bench.run(*ONE_ARM)["gaps", "all"]
    assert (row.state, bench.ran) == ("failed", [])
    assert "made with Training.batch_size 16, not 8" in row.notes[0]


def test_the_table_has_paired_tests_and_keeps_labels_as_text(bench):
    right = {"gaps": 3, "lead": 9, "scratch": 2}
    bench.is_right = lambda stage, index: index < right[stage.title.split(",")[0]]
    rows = bench.run("lead/Arm.label = '=1+1 | <b>*x*</b> $\\\\bad$'")
    table = list(csv.DictReader(io.StringIO(bench.read("results.csv"))))
    gaps, lead = ([100 * (index < right[arm]) for index in range(12)] for arm in ("gaps", "lead"))
    expected = scipy.stats.ttest_rel(lead, gaps)
    found = [float(table[1][f"rouge1_{end}"]) for end in ("p", "p_holm", "diff_low", "diff_high")]
    wanted = [expected.pvalue, 2 * expected.pvalue, *expected.confidence_interval()]
    assert found == pytest.approx(wanted, rel=1e-5)
    assert table[0]["rouge1_diff"] == ""
    assert table[0]["notes"] == "75% of the summaries are empty."
    assert table[1]["label"].startswith("'=1+1")
    assert r"=1+1 \| \<b\>\*x\*\</b\> \$\\bad\$" in bench.read("results.md")
    image = bench.draw(bench.study, "topics", list(rows.values()))
    assert matplotlib.image.imread(io.BytesIO(image)).std() > 0


def test_the_papers_figures_stand_only_beside_its_own_task_and_size(bench):
    sources = {"news": bench.corpus, "xsum": bench.splits}
    xsum = ("Study.tasks = ['xsum']", f"Data.sources = {sources}", "lead/Arm.paper = 'Lead'")
    rows = bench.run(*xsum, "Study.sizes = [10, 'all']")
    assert {key: row.paper for key, row in rows.items() if row.paper} == {
        ("lead", "all"): {"rouge1": 39.22, "rouge2": 16.12, "rougeL": 31.09}
    }
    assert "Its references are raw" in bench.read("results.md")
    assert not bench.run(*xsum, "Study.test_limit = 5")["lead", "all"].paper
    assert not bench.run("lead/Arm.paper = 'Lead'")["lead", "all"].paper


def assert_sweep_refuses(command, bench, obstacle):
    arguments = ["sweep", "--workdir", bench.workdir, "--gin_file", bench.file]
    assert_refused(command, bench.folder, obstacle, *arguments)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.md", "mine"),
        ("sweep.json", '{"format": 1, "rates": [0.1, 0.2]}'),
        ("lease.json", '{"tenant": "me"}'),
    ],
)
def test_a_folder_with_other_files_is_left_alone(command, bench, name, content):
    bench.workdir.mkdir()
    (bench.workdir / name).write_text(content)
    assert_sweep_refuses(command, bench, bench.workdir / name)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("topics.png", kind) for kind in OBSTACLES),
        ("results.md", "file"),
        ("results.csv", "file"),
        ("sweep.json", "folder"),
        ("stages", "file"),
        ("stages/vocab-*", "file"),
        ("stages/vocab-*/stage.gin", "file"),
        ("stages/vocab-*/log.txt", "link"),
    ],
)
def test_a_users_file_among_a_sweeps_own_is_left_alone(command, bench, name, kind):
    bench.status_of = lambda stage: 75
    bench.run()
    path = Path(bench.workdir, name.replace("vocab-*", bench.ran[0].folder.name))
    assert_sweep_refuses(command, bench, put_in_the_way(path, kind))


def test_unrelated_files_stay_and_a_plot_that_comes_during_the_work_is_spared(bench):
    bench.run(*ONE_ARM)
    other, plot = (Path(bench.workdir, name) for name in ("other.png", "topics.png"))
    other.write_text("mine")
    bench.run(*ONE_ARM)
    bench.status_of = lambda stage: plot.write_text("mine") and 0
    with pytest.raises(UserError, match=r"topics\.png is in the way"):
        bench.run()
    assert other.read_text() == plot.read_text() == "mine"


@pytest.mark.parametrize(
    ("task", "beam", "caveat"),
    [
        ("xsum", 1, None),
        ("xsum", 8, "It has a beam of 8; the paper's ablations are greedy."),
        ("aeslc", 1, "It has a beam of 1; the paper's has 8."),
        ("aeslc", 8, None),
    ],
)
def test_base_was_decoded_greedily_on_the_ablation_tasks(bench, task, beam, caveat):
    sources = {"news": bench.corpus, task: bench.splits}
    study = (f"Study.tasks = ['{task}']", f"Data.sources = {sources}", "Arm.paper = 'PEGASUS-BASE'")
    row = bench.run(*ONE_ARM, *study, f"Decoding.beam_size = {beam}")["gaps", "all"]
    assert row.paper
    assert [each for each in row.caveats if "a beam of" in each] == ([caveat] if caveat else [])


@pytest.mark.parametrize(
    ("what", "usual", "other", "note"),
    [("reference_of", "a b", "a", "other references"), ("language_of", "en", "de", "language")],
)
def test_scores_of_different_things_are_not_paired(bench, what, usual, other, note):
    setattr(bench, what, lambda stage: other if stage.title.startswith("lead") else usual)
    rows = bench.run("Study.references = 'cut'")
    assert rows["lead", "all"].scores
    assert not rows["lead", "all"].differences
    assert note in rows["lead", "all"].notes[-1]
    assert rows["scratch", "all"].differences


def test_another_budget_than_the_baselines_is_noted(bench):
    def finish(stage, finish=bench.finish):
        steps = 300 if stage.title == "lead" else 200
        (stage.folder / "config.gin").write_text(f"Training.steps = {steps}\n")
        finish(stage)

    bench.finish, bench.is_right = finish, lambda stage, index: True
    bench.file.write_text(bench.file.read_text().replace("pretrain/Training.steps = 6", ""))
    rows = bench.run("scratch/Training.batch_size = 16")
    assert [row.notes for row in rows.values()] == [
        [],
        ["Pre-training took 300 steps of 8 rows; the baseline's took 200 steps of 8 rows."],
        ["Fine-tuning took 8 steps of 16 rows; the baseline's took 8 steps of 8 rows."],
    ]


def test_rows_that_are_one_run_say_so(bench):
    arms = ("gaps/pretrain/Stage.recipes = ['objectives/lead.gin']", "lead/all/Step.dropout = 0.2")
    rows = bench.run(*arms, "Study.sizes = [0, 'all']")
    assert rows["lead", 0].notes[-1] == "This is the same run as Gaps."
    assert not rows["lead", 0].differences
    assert rows["lead", "all"].differences


def test_a_stage_whose_steps_grow_begins_as_the_longest_shorter_run(bench):
    found = {}

    def note(stage):
        found[stage.kind] = sorted(int(step.name) for step in stage.folder.glob("checkpoints/*"))
        return 0

    def begins_with(*bindings):
        found.clear()
        assert bench.run(*ONE_ARM, *bindings)["gaps", "all"].state == "done"
        return found.get("pretrain"), found["finetune"]

    bench.status_of = note
    assert begins_with() == ([], [])
    assert begins_with("finetune/Training.steps = 20") == (None, [8])
    assert begins_with("finetune/Training.steps = 30") == (None, [20])
    assert begins_with("finetune/Training.steps = 12") == (None, [8])
    assert begins_with("finetune/Training.steps = 7") == (None, [])
    assert begins_with("finetune/Training.steps = 40", "finetune/Step.dropout = 0.3") == (None, [])
    assert begins_with("pretrain/Training.steps = 9") == ([6], [])
    bench.workdir = bench.workdir.rename(bench.workdir.with_name("moved"))
    assert begins_with("finetune/Training.steps = 50") == (None, [])


@pytest.mark.parametrize("is_running", [False, True])
def test_a_shorter_run_that_was_stopped_is_gone_on_from(bench, monkeypatch, is_running):
    def stop_midway(stage):
        if stage.kind != "finetune":
            return 0
        found.append([step.name for step in stage.folder.glob("checkpoints/*")])
        save_checkpoint(stage, step=5)
        return 1

    found, bench.status_of = [], stop_midway
    bench.run(*ONE_ARM)
    monkeypatch.setattr(lease, "DYING_SECONDS", 0)
    with lease.Lease(bench.ran[-1].folder).held() if is_running else contextlib.nullcontext():
        bench.run(*ONE_ARM, "finetune/Training.steps = 20")
    assert found == [[], [] if is_running else ["5"]]


def test_a_chain_of_arms_keeps_the_settings_of_one_that_is_left_out(bench):
    chain = [
        *("gaps/Training.steps = 9", "topics/Training.steps = 3", "last/Training.steps = 4"),
        *("more/Arm.label = 'More'", "more/Arm.start_from = 'gaps'", "more/Training.steps = 5"),
        "last/Arm.start_from = 'more'",
    ]
    rows = bench.run(*chain, "scratch/Arm.label = 'Scratch'", "Study.arms = ['lead', 'last']")
    assert rows["last", "all"].notes[-2] == (
        "Fine-tuning took 9 steps of 8 rows, then 5 steps of 8 rows, then 4 steps of 8 rows; the "
        "baseline's took 3 steps of 8 rows."
    )


def test_an_arm_goes_on_from_the_fine_tuned_model_of_another(bench):
    further = ["more/Arm.start_from = 'gaps'", "more/Calibration.candidates = 4"]
    study = ["Study.arms = ['more', 'gaps']", "Study.seeds = [0, 1]", "Study.sizes = [0, 'all']"]
    rows = bench.run(*ONE_ARM, *further, *study)
    assert (bench.kinds().count("pretrain"), bench.kinds().count("finetune")) == (1, 4)
    assert rows["more", 0].state == "not applicable"
    for first, second in zip(rows["gaps", "all"].tests, rows["more", "all"].tests, strict=True):
        assert second.parent.parent is first.parent
        assert "Calibration.candidates" not in first.parent.settings
        for key in ("Data.input_length", "Data.target_length", "Decoding.alpha"):
            assert key in second.parent.settings  # Or it would come from the first model.
        (first.parent.folder / "best/4").mkdir(parents=True)
        assert f"--init-from {first.parent.folder}/best " in " ".join(second.parent.arguments())


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("scratch/Arm.start_from = 'gaps'", "Arm.pretrain would be ignored"),
        ("lead/Arm.start_from = 'gaps'", "lead/pretrain/Stage.recipes would be ignored"),
        ("gaps/Arm.start_from = 'lead'\ngaps/Objective.gap_ratio = 0.2", "ratio would be ignored"),
        ("gaps/Arm.start_from = 'lead'\ngaps/Data.vocab_pieces = 70", "pieces would be ignored"),
        ("gaps/Arm.start_from = 'gaps'", "leads in a circle"),
        ("gaps/Arm.start_from = 'led'", "Did you mean 'lead'"),
        (f"gaps/Arm.start_from = 'lead'\n{CHOICES}", "lead has several to choose from"),
    ],
)
def test_a_start_that_is_not_one_model_is_refused(bench, binding, message):
    with pytest.raises(UserError, match=message):
        bench.plan(binding)
