"""The README's and the manual's commands, as they stand there, on small synthetic files."""

import csv
import gzip
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pegasus_jax.api.settings import gin_inputs
from pegasus_jax.cli.flags import split_gin_overrides
from pegasus_jax.cli.main import build_parser
from pegasus_jax.config import parsing
from tests.texts import documents, pairs, write_rows

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
# In the order of the README's table. A page may use the files that earlier ones leave.
PAGES = [README, *map(ROOT.joinpath, re.findall(r"\| \[.*?\]\((docs/.*?)\)", README.read_text()))]

# These install, test or benchmark, or are marked.
NOT_RUN = re.compile(
    r"^(make|pip|source|\.venv/bin/python -m pytest|python -m benchmarks)\b"
    r"|# needs (a pod|a bucket|the TPU compiler)$"
)
# For time. Each goes after the command's name.
SHORTENED = {
    "pretrain": "--gin.Training.steps=2 --gin.Training.batch_size=8 --eval-every 0",
    "finetune": "--gin.Training.steps=2 --gin.Training.batch_size=8 --eval-every 1 "
    "--gin.Data.input_length=48 --gin.Data.target_length=8",
    "evaluate": "--limit 8",
    "vocab": "--gin.Data.vocab_pieces=60",
    "sweep": "--dry-run",
}
NAMED_FILE = re.compile(r"# (\w+\.(?:gin|py|txt))\b")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", page.read_text())


def lines_of(block):
    joined = re.sub(r"\s*\\\n\s*", " ", block)
    # The scripts themselves are run by the pod tests.
    joined = re.sub(r"launch/tpu_\w+\.sh (?=status)", "pegasus-jax pod ", joined)
    joined = re.sub(r"launch/tpu_(\w+)\.sh", r"pegasus-jax pod \1", joined)
    return [line for line in joined.splitlines() if line and not line.startswith("#")]


def shortened(line):
    # A teacher of two steps would write nothing.
    line = line.replace("--out taught", "--min-length 4 --no-repeat-ngram-size 1 --out taught")
    line = line.replace("runs/subjects/stages/finetune-ID", "runs/tuned")
    line = line.replace("aeslc_bart.gin", "aeslc_bart.gin --gin.Data.input_length=48")
    pattern = rf"pegasus-jax ({'|'.join(SHORTENED)})\b"
    return re.sub(pattern, lambda found: f"{found[0]} {SHORTENED[found[1]]}", line)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name
)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert sorted(PAGES[1:]) == sorted(ROOT.glob("docs/*.md"))


def test_no_block_escapes_these_tests():
    """Output belongs in a `console` block. The architecture's plain blocks are diagrams."""
    for page in (each for each in PAGES if each.name != "architecture.md"):
        languages = re.findall(r"(?m)^```(.*)", page.read_text())[::2]
        assert set(languages) <= {"sh", "console", "python", "text"}, page.name
        assert all(map(NAMED_FILE.match, blocks(page, "text"))), page.name


@pytest.mark.parametrize(
    "block",
    [pytest.param(block, id=page.name) for page in PAGES for block in blocks(page, "console")],
)
def test_sample_output_is_what_the_command_prints(block, tmp_path, monkeypatch, command):
    """`$ cat FILE` gives the later commands that file, and `...` stands for any lines."""
    monkeypatch.chdir(tmp_path)
    for step in re.split(r"(?m)^\$ ", block)[1:]:
        line, _, shown = step.partition("\n")
        program, *arguments = shlex.split(lines_of(line)[0])
        if program == "cat":
            Path(*arguments).write_text(shown)
        else:
            refused = shown.startswith("error:")
            result = command(*arguments, status=2 if refused else 0)
            pattern = "(?:.*\n)*".join(map(re.escape, shown.split("...\n")))
            printed = result.err if refused else result.out
            assert re.fullmatch(pattern, printed), printed


def test_commands_that_are_not_run_have_real_flags_and_recipes():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in lines_of(block)]
    unrun = [line for line in lines if NOT_RUN.search(line) and line.startswith("pegasus-jax")]
    assert len(unrun) > 5
    assert all("--dry-run" in line or NOT_RUN.search(line) for line in lines if "gs://" in line)
    for line in unrun:
        arguments, overrides = split_gin_overrides(shlex.split(line, comments=True)[1:])
        options = build_parser().parse_args(arguments)
        options.gin_overrides = overrides
        parsing.load(*gin_inputs(options))


def write_the_users_files(folder):
    write_rows(folder / "corpus.jsonl", documents(150))
    for seed, name in enumerate(("train", "validation", "test")):
        write_rows(folder / f"{name}.jsonl", pairs(120 if name == "train" else 8, seed))
    archive = [
        {"id": n, "url": "https://example.org", "text": t} for n, t in enumerate(documents(8))
    ]
    write_rows(folder / "archive.jsonl", archive)
    write_rows(folder / "emails.jsonl", documents(3))
    (folder / "article.txt").write_text(documents(1)[0])
    headlines = (f"{row['document']}\t{row['summary']}\n" for row in pairs(20))
    (folder / "headlines.tsv").write_text("".join(headlines))
    (folder / "raw").mkdir()
    long = documents(1500, sentences=(9, 10))
    write_rows(
        folder / "raw" / "a.jsonl", [{"text": t, "url": "https://example.org"} for t in long]
    )

    study = (parsing.GIN_FOLDER / "studies" / "aeslc.gin").read_text()
    for seed, name in enumerate(sorted(set(re.findall(r"'(data/.*)\.gz'", study)))):
        rows = [
            {"email_body": row["document"], "subject_line": row["summary"]}
            for row in pairs(1000, seed)
        ]
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        articles = [{"title": text[:12], "text": text} for text in documents(20, seed)]
        write_rows(folder / name, rows if "aeslc" in name else articles)
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes()))
        (folder / name).unlink()


def stand_in_for_the_hub(vocabulary):
    """A folder with a hub model's name is read in its place."""
    from tests.interop.barts import save_small_bart
    from tests.interop.foreign import save_peer, small_peer
    from tests.interop.t5s import save_small_t5

    Path("facebook").mkdir()
    save_small_bart(Path("facebook/bart-base"), encoder_layers=1, decoder_layers=6)
    Path("facebook/bart-large-cnn").symlink_to("bart-base")
    save_peer(small_peer(vocabulary), vocabulary, Path("google/pegasus-large"))
    save_small_t5(Path("google/flan-t5-base"), "v1.1")
    Path("google-t5").mkdir()
    save_small_t5(Path("google-t5/t5-small"))


def fill_rating_sheets(folder):
    for sheet in folder.glob("*.csv"):
        with sheet.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        with sheet.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row | {"rating": 1 + index % 5} for index, row in enumerate(rows))


def run_apart(*program, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "JAX_NUM_CPU_DEVICES": "1", **variables}
    done = subprocess.run(program, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{program[-1]}\n{done.stderr}"


def run_shell(block, command):
    lines = [shortened(line) for line in lines_of(block) if not NOT_RUN.search(line)]
    # A plain command runs in this process, which saves its imports. A module would stay registered.
    if not all(line.startswith("pegasus-jax") and "--module" not in line for line in lines):
        run_apart("bash", "-euo", "pipefail", "-c", "\n".join(lines))
        return
    for line in lines:
        if "ratings table" in line:
            fill_rating_sheets(Path("study/sheets"))
        command(*shlex.split(line, comments=True)[1:])


@pytest.mark.slow
def test_the_commands_and_programs_run(tmp_path, monkeypatch, command, vocabulary):
    monkeypatch.chdir(tmp_path)
    write_the_users_files(tmp_path)
    stand_in_for_the_hub(vocabulary)
    for page in PAGES:
        programs = []
        for block in blocks(page, "(?:python|text)"):
            if named := NAMED_FILE.match(block):
                Path(named[1]).write_text(block)
            else:
                programs.append(block)
        for block in blocks(page, "sh"):
            run_shell(block, command)
        if programs:
            run_apart(sys.executable, "-c", "\n".join(programs), PEGASUS_VOCAB="spiece.model")
    # The shell's `wait` hides the status of the two hosts.
    assert command("inspect", "runs/two", "--json").json["step"] == 2
