"""Hub names, with the real client and a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub.constants
import peft
import pytest
import safetensors.numpy

from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.errors import RunError, UserError
from pegasus_jax.loading.opening import open_checkpoint
from tests.interop.foreign import copy_without, save_peer, update_json, weights_at
from tests.interop.test_peft import CONFIG, assert_same_logits, save_adapter
from tests.jobs import metrics, run_job

pytestmark = pytest.mark.medium

NAME, COMMIT = "someone/pegasus", "c0ffee" + "0" * 34
OLD_COMMIT = "01d" + "0" * 37


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.commits.get(unquote(revision), revision)
        folder = {COMMIT: self.server.folder, OLD_COMMIT: self.server.old_folder}.get(commit)
        file = (folder or self.server.folder) / name
        self.server.requests.append((self.command, file.name))
        is_found = repository == NAME and folder and file.is_file()
        content = file.read_bytes() if is_found else b""
        self.send_response(200 if is_found else self.server.bare_status or 404)
        if not is_found and not self.server.bare_status:
            missing = "Repo" if repository != NAME else "Entry" if folder else "Revision"
            self.send_header("X-Error-Code", f"{missing}NotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        is_cut = self.server.cut_file == self.path.rpartition("/")[2]
        self.wfile.write(content[: len(content) // 2] if is_cut else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """Points the client, in this process and in those that it starts, at a port."""
    monkeypatch.chdir(tmp_path)

    def point(port):
        url, cache = f"http://127.0.0.1:{port}", str(tmp_path / "cache")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}
        constants |= {"HF_HUB_CACHE": cache, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HUB_CACHE", cache)
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")

    return point


@pytest.fixture
def hub(point_at, saved, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests = copy_without(saved, tmp_path / "served"), []
        server.bare_status = None  # For a missing file, in place of the hub's own answer.
        server.cut_file = server.old_folder = None
        server.commits = {"main": COMMIT, "refs/pr/1": OLD_COMMIT}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # Ours, and not listening.
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def downloaded(hub):
    return sorted(name for method, name in hub.requests if method == "GET" and "." in name)


def test_only_the_needed_files_come_and_then_serve_offline(hub, saved, point_at, closed_port):
    for name in ("pytorch_model.bin", "tf_model.h5", "tokenizer.json"):
        (hub.folder / name).write_text("unused")
    expected = digest(weights_at(saved))
    assert digest(weights_at(NAME)) == expected
    (stage,) = open_checkpoint(NAME).about.origin
    assert (stage["init_from"], stage["revision"]) == (NAME, COMMIT)
    assert downloaded(hub) == sorted(file.name for file in saved.iterdir())
    point_at(closed_port)
    assert digest(weights_at(NAME)) == expected


def test_shards_are_downloaded(hub, peer, vocabulary, saved):
    shutil.rmtree(hub.folder)
    save_peer(peer, vocabulary, hub.folder, max_shard_size="20KB")
    assert digest(weights_at(NAME)) == digest(weights_at(saved))


def test_only_a_404_means_that_a_file_is_missing(hub, saved):
    hub.bare_status = 404  # As mirrors answer.
    assert digest(weights_at(NAME)) == digest(weights_at(saved))
    hub.bare_status = 403
    with pytest.raises(RunError, match=r"Downloading adapter_config\.json"):
        open_checkpoint(NAME)


def test_a_cut_download_leaves_no_checkpoint_and_comes_whole_later(hub, saved, command, tmp_path):
    hub.cut_file = "model.safetensors"
    result = command("import", NAME, "--out", "imported", status=1)
    assert "Downloading model.safetensors" in result.err
    assert "Traceback" not in result.err
    assert not list(tmp_path.glob("imported/*"))
    hub.cut_file = None
    command("import", NAME, "--out", "imported")
    assert digest(weights_at("imported")) == digest(weights_at(saved))


def test_another_model_is_refused_from_its_config_alone(hub):
    update_json(hub.folder / "config.json", model_type="mbart")
    with pytest.raises(UserError, match=f"Cannot use {NAME}. .*model_type 'mbart'"):
        open_checkpoint(NAME)
    assert downloaded(hub) == ["config.json"]


def test_a_mistyped_path_is_named_as_a_path(hub, tmp_path, point_at, closed_port):
    with pytest.raises(UserError, match=f"{tmp_path}/runs/pre does not exist.*no such model"):
        open_checkpoint("runs/pre")
    hub.requests.clear()
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match="at runs/pre: it does not exist"):
        open_checkpoint("runs/pre")
    assert not hub.requests
    point_at(closed_port)
    with pytest.raises(UserError, match=r"rnus/pre does not exist.*cannot be reached"):
        open_checkpoint("rnus/pre")


@pytest.fixture
def pinned(hub, saved, tmp_path):
    """An adapter of a revision whose weights the hub's main branch no longer has."""
    hub.old_folder, file = saved, hub.folder / "model.safetensors"
    tensors = safetensors.numpy.load(file.read_bytes())
    tensors["model.encoder.layers.0.fc1.weight"] *= 2
    safetensors.numpy.save_file(tensors, file)
    save_adapter(saved, tmp_path / "pinned")
    expected = digest(weights_at("pinned"))
    update_json(tmp_path / "pinned" / CONFIG, base_model_name_or_path=NAME, revision="refs/pr/1")
    return expected


def test_an_adapters_revision_is_obeyed_and_kept(hub, pinned, command, point_at, closed_port):
    assert digest(weights_at("pinned")) == pinned
    command("import", "pinned", "--out", "ours")
    theirs = peft.AutoPeftModelForSeq2SeqLM.from_pretrained("pinned")
    hub.commits["refs/pr/1"] = COMMIT
    command("export", "--checkpoint", "ours", "--format", "peft", "--out", "again")
    assert_same_logits(peft.AutoPeftModelForSeq2SeqLM.from_pretrained("again"), theirs)
    point_at(closed_port)
    assert digest(weights_at("ours")) == digest(weights_at("again")) == pinned


def test_only_a_folder_or_another_revision_replaces_an_adapters(pinned, saved, command, tmp_path):
    def imported_over(base):
        shutil.rmtree("ours", ignore_errors=True)
        command("import", "pinned", "--base", base, "--out", "ours")
        return open_checkpoint("ours").about.adaptation.base

    for changes, message in (
        ({"revision": "gone"}, f"{NAME}@gone, cannot be opened.*no such model or revision"),
        ({"revision": "../up"}, "must be a branch, tag or commit"),
        ({"revision": "refs/pr/1", "base_model_name_or_path": str(saved)}, "model on the hub"),
    ):
        update_json(tmp_path / "pinned" / CONFIG, **changes)
        with pytest.raises(UserError, match=message):
            open_checkpoint("pinned")
    assert imported_over(NAME) == f"{NAME}@{OLD_COMMIT}"
    assert imported_over(f"{NAME}@main") == f"{NAME}@{COMMIT}"
    assert imported_over(saved) == str(saved)


def test_an_adapter_that_we_train_keeps_its_bases_commit(hub, pinned, micro, command, tmp_path):
    run = [*micro.finetune, "--init-from", NAME, "--workdir", "run", "--lora-rank", 2]
    command(*run, "--steps", 0)
    hub.commits["main"] = OLD_COMMIT
    command("export", "--checkpoint", "run", "--format", "peft", "--out", "theirs")
    config = json.loads((tmp_path / "theirs" / CONFIG).read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, COMMIT)


@pytest.mark.slow
def test_pretraining_goes_on_from_the_hub_and_resumes_without_it(hub, micro, command, tmp_path):
    run = ["pretrain", *micro.rows, "--data", micro.corpus, "--init-from", NAME, "--workdir", "run"]
    command(*run, "--steps", 0)
    assert digest(weights_at("run")) == digest(weights_at(NAME))

    hub.requests.clear()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "someone").mkdir()  # Which makes the name a path.
    command(*run, "--steps", 40)
    assert not hub.requests
    losses = [row["loss"] for row in metrics(tmp_path / "run") if "loss" in row]
    assert losses[-1] < losses[0] - 0.5
    stages = open_checkpoint("run").about.origin
    assert [(each["stage"], each["init_from"]) for each in stages] == [
        ("import", NAME),
        ("pretrain", NAME),
    ]


@pytest.mark.slow
def test_two_hosts_each_take_their_shards(hub, saved, micro):
    run = [*micro.finetune, "--init-from", NAME, "--workdir", "run", "--steps", 0]
    for result in run_job([*run, "--mesh", "fsdp=2,tensor=2"], processes=2, devices=2):
        assert result.status == 0, result.err
    assert digest(weights_at("run")) == digest(weights_at(saved))
