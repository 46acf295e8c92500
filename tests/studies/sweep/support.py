"""A small study on synthetic files, and a stand-in for the commands that its stages run."""

import json

from pegasus_jax import config, paths
from pegasus_jax.evaluation import results
from pegasus_jax.studies.sweep import planning, run
from pegasus_jax.studies.sweep.study import Study
from tests.jobs import MODEL, ROWS
from tests.texts import documents, pairs, write_rows

STUDY = """
Study.arms = ['gaps', 'lead', 'scratch']
Study.tasks = ['topics']
gaps/Arm.label = 'Gaps'
lead/pretrain/Stage.recipes = ['objectives/lead.gin']
scratch/Arm.pretrain = False
pretrain/Data.task = 'news'
pretrain/Data.vocab_pieces = 60
pretrain/Training.steps = 6
finetune/Training.steps = 8
"""


class Bench:
    def __init__(self, folder):
        self.folder, self.workdir = folder, paths.as_path(folder / "sweep")
        self.splits = {
            split: write_rows(folder / f"{split}.jsonl", pairs(count, seed))
            for seed, (split, count) in enumerate(
                {"train": 40, "validation": 8, "test": 12}.items()
            )
        }
        self.corpus = write_rows(folder / "corpus.jsonl", documents(150))
        sources = {"news": self.corpus, "topics": self.splits}
        self.file = folder / "study.gin"
        self.file.write_text(f"{MODEL}{ROWS}{STUDY}Data.sources = {sources}\n")
        self.ran = []
        self.status_of = lambda stage: 0
        self.is_right = lambda stage, index: index % 2 == 0
        self.reference_of = lambda stage: "a b"
        self.language_of = lambda stage: "en"

    def plan(self, *bindings):
        self.study = Study([str(self.file)], bindings)
        return planning.plan(self.study, self.workdir)

    def run(self, *bindings):
        cells, self.ran = self.plan(*bindings), []
        self.scheduler, rows = run.run(self.study, cells, self.workdir, self.execute)
        return {(row.arm, row.size): row for row in rows}

    def execute(self, stage):
        assert not stage.parent or stage.parent.is_finished()
        self.ran.append(stage)
        if not (status := self.status_of(stage)):
            self.finish(stage)
        return status

    def finish(self, stage):
        """Leaves what the command would. The fixture takes the file `trained` for a checkpoint."""
        if stage.kind != "evaluate":
            (stage.folder / ("spiece.model" if stage.kind == "vocab" else "trained")).touch()
            return
        settings = config.load([stage.folder / "stage.gin"])
        reference, language = self.reference_of(stage), self.language_of(stage)
        rows = [
            results.Prediction(i, "a b" if self.is_right(stage, i) else "", reference, f"text {i}")
            for i in range(stage.flags["--limit"] or 12)
        ]
        setup = results.Setup(
            *(str(stage.parent.product), 1, settings.data.task or "topics", []),
            *(stage.flags["--split"], stage.flags["--limit"], len(rows), 0, 0, language),
            *(stage.flags["--references"], settings.data.target_length, results.digest_rows(rows)),
            *("model", "data", settings.data.input_length, "auto", vars(settings.decoding)),
        )
        saved = results.Results(stage.folder, setup, overwrite=True)
        saved.rewrite(rows)
        share = sum(row.prediction == row.reference for row in rows) / len(rows)
        saved.finish(dict.fromkeys(("rouge1", "rouge2", "rougeL"), 100 * share), b"")

    def kinds(self):
        return [stage.kind for stage in self.ran]

    def read(self, name):
        return (self.workdir / name).read_text("utf-8-sig")


def stages_of(cells):
    """The folders of all the stages that lead to a test, by kind."""
    found = {}
    for stage in (test for cell in cells for row in cell.trials for t in row for test in t.tests):
        while stage:
            found.setdefault(stage.kind, set()).add(stage.folder.name)
            stage = stage.parent
    return found


def edit_json(file, change):
    facts = json.loads(file.read_text())
    change(facts)
    file.write_text(json.dumps(facts))
