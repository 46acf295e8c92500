"""What --dry-run prints, and what it refuses."""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pegasus_jax.api.settings import gin_inputs
from pegasus_jax.cli.main import build_parser
from pegasus_jax.cli.summary_commands import add_summarize_flags
from pegasus_jax.config import parsing
from tests.tpu.gke.pods import (
    AWKWARD,
    DATA,
    GKE,
    WORKDIR,
    container_of,
    job_of,
    pod_of,
    process_of,
)

GOOGLE = "cloud.google.com/"
VM = ["pod", "pretrain", "--dry-run", "--workdir", WORKDIR, *DATA]


@pytest.fixture(autouse=True)
def _without_network_or_kubectl(monkeypatch):
    def refuse(*arguments):
        pytest.fail(f"A dry run reached for the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("PATH", "")


def settings_of(manifest):
    """As the pod's own command reads them."""
    options = build_parser().parse_args(process_of(manifest)[0][1:])
    options.gin_overrides = []
    return options, parsing.load(*gin_inputs(options))


@pytest.mark.parametrize(
    ("tpu", "slices", "accelerator", "topology", "hosts", "chips"),
    [
        ("v4-8", 1, "tpu-v4-podslice", "2x2x1", 1, 4),
        ("v5e-1", 1, "tpu-v5-lite-podslice", "1x1", 1, 1),
        ("v5litepod-8", 1, "tpu-v5-lite-podslice", "2x4", 1, 8),
        ("v5p-256", 1, "tpu-v5p-slice", "4x4x8", 32, 4),
        ("v6e-256", 2, "tpu-v6e-slice", "16x16", 64, 4),
        ("TPU7x-128", 4, "tpu7x", "4x4x4", 16, 4),
    ],
)
def test_each_slice_is_a_job_and_each_host_a_pod(
    dry_run, tpu, slices, accelerator, topology, hosts, chips
):
    manifest = dry_run("--tpu", tpu, "--slices", slices, "--batch-size", 1024).json
    assert manifest["spec"]["replicatedJobs"][0]["replicas"] == slices
    assert (job_of(manifest)["parallelism"], job_of(manifest)["completions"]) == (hosts, hosts)
    assert pod_of(manifest)["nodeSelector"] == {
        f"{GOOGLE}gke-tpu-accelerator": accelerator,
        f"{GOOGLE}gke-tpu-topology": topology,
    }
    assert container_of(manifest)["resources"] == {"limits": {"google.com/tpu": chips}}
    pool = manifest["metadata"]["annotations"].get("alpha.jobset.sigs.k8s.io/exclusive-topology")
    assert pool == (f"{GOOGLE}gke-nodepool" if hosts > 1 else None)
    hardware = settings_of(manifest)[1].hardware
    assert (hardware.tpu, hardware.slices, hardware.platform) == (tpu, slices, "tpu")


def test_a_tpu7x_chip_is_two_devices(dry_run):
    dry_run("--tpu", "tpu7x-16", "--mesh", "data=1,fsdp=16", "--batch-size", 16)
    assert "does not split" in dry_run("--tpu", "tpu7x-16", "--batch-size", 8, status=2).err


@pytest.mark.parametrize(
    ("flag", "spot", "rule", "tolerated"),
    [
        ([], None, ("gke-spot", "DoesNotExist"), []),
        (["--spot"], "true", None, ["gke-spot"]),
        (["--reserved"], None, ("reservation-name", "Exists"), ["reservation-name"]),
    ],
)
def test_pods_go_only_to_the_capacity_that_was_asked_for(dry_run, flag, spot, rule, tolerated):
    pod = pod_of(dry_run(*flag).json)
    assert pod["nodeSelector"].get(f"{GOOGLE}gke-spot") == spot
    assert [each["key"].removeprefix(GOOGLE) for each in pod.get("tolerations", [])] == tolerated
    if rule:
        (required,) = pod["affinity"]["nodeAffinity"].values()
        wanted = {"key": GOOGLE + rule[0], "operator": rule[1]}
        assert required == {"nodeSelectorTerms": [{"matchExpressions": [wanted]}]}
    else:
        assert "affinity" not in pod


def test_the_other_flags_are_obeyed(dry_run):
    manifest = dry_run(
        *("--name", "mine", "--zone", "us-west4-a", "--service-account", "trainer"),
        *("--node-selector", f"{GOOGLE}reservation-name=ours", "--retries", 0),
        *("--env", "WANDB_API_KEY=secret://keys"),
    ).json
    pod, container = pod_of(manifest), container_of(manifest)
    assert (manifest["metadata"]["name"], pod["serviceAccountName"]) == ("mine", "trainer")
    assert pod["nodeSelector"]["topology.kubernetes.io/zone"] == "us-west4-a"
    assert pod["nodeSelector"][f"{GOOGLE}reservation-name"] == "ours"
    assert manifest["spec"]["failurePolicy"]["maxRestarts"] == 0
    assert container["image"] == GKE[-1]
    secret = {"secretKeyRef": {"name": "keys", "key": "WANDB_API_KEY"}}
    assert {"name": "WANDB_API_KEY", "valueFrom": secret} in container["env"]


@pytest.mark.parametrize("stage", ["pretrain", "finetune"])
def test_gin_files_and_the_users_text_arrive_as_they_are(dry_run, stage):
    Path("inner.gin").write_text("STEPS = 77\nTraining.steps = %STEPS")
    Path("mine.gin").write_text("include 'inner.gin'")
    workdir = "gs://bucket/$(PEGASUS_JOIN_SECONDS) $$: {a}"
    result = dry_run(
        *("--gin_file", "mine.gin", "--input-field", AWKWARD, "--workdir", workdir),
        *("--env", "HOME=/home", "--env", f"NOTE={AWKWARD}"),
        stage=stage,
    )
    Path("inner.gin").unlink()
    options, config = settings_of(result.json)
    assert (options.command.__name__, options.workdir) == (stage, workdir)
    assert (config.training.steps, config.data.input_field) == (77, AWKWARD)
    assert process_of(result.json)[1]["NOTE"] == AWKWARD
    assert "Not checked: gs://bucket/corpus." in result.err


def test_a_batch_job_gets_its_files_and_flags(dry_run):
    manifest = dry_run("--keep", "id", "--beam-size", 3, stage="summarize").json
    options, config = settings_of(manifest)
    assert (options.files, options.out) == (["gs://bucket/in"], "gs://bucket/o.jsonl")
    assert (options.keep, config.decoding.beam_size) == (["id"], 3)


def test_no_flag_of_a_batch_job_is_lost_on_its_way(dry_run):
    flags = "--keep", "id", "--n-best", 2, "--batch-size", 3, "--json", "--check"
    arrived = [
        settings_of(dry_run(*flags, *grouping, stage="summarize").json)[0]
        for grouping in (["--together"], ["--group-by", "story"])
    ]
    add_summarize_flags(parser := argparse.ArgumentParser())
    usual = vars(parser.parse_args(["--checkpoint", "none"]))
    lost = {name for name in usual if all(vars(each)[name] == usual[name] for each in arrived)}
    # The first two go as bindings, and the last as --checker.
    assert {name for name in lost if "." not in name} == {"mesh", "gin_file", "check"}


def test_modules_and_shipped_files_are_there_in_the_pod(dry_run, tmp_path):
    Path("code").mkdir()
    Path("code/gke_tasks.py").write_text("import chardet, gke_neighbour\nprint('Hello.')")
    Path("code/gke_neighbour.py").write_text("WORD = 'first'")
    Path("words.txt").write_text("second")
    result = dry_run("--module", "code/gke_tasks.py", "--ship", "words.txt", "--tracker", "wandb")
    assert "has this code of pegasus-jax, chardet, wandb." in result.err
    command, variables = process_of(result.json)
    assert "--gin_bindings=Data.modules = ('code/gke_tasks.py',)" in command

    Path.cwd().rename(tmp_path / "gone")
    reader = ["/bin/cat", "code/gke_neighbour.py", "words.txt"]
    printed = subprocess.check_output(
        [sys.executable, *command[1 : command.index("pegasus-jax")], *reader],
        env=os.environ | variables | {"TMPDIR": str(tmp_path)},
        cwd=tmp_path,
    )
    assert printed == b"WORD = 'first'second"


def test_what_cannot_reach_the_pods_is_refused(dry_run, launch, vocab_file):
    Path("big").write_bytes(os.urandom(100_000))
    assert "the limit is 120" in dry_run("--ship", "big", status=2).err
    assert "has no room for it" in dry_run("--vocab", vocab_file, status=2).err
    assert "the workers cannot see it" in dry_run("--workdir", "run", status=2).err
    assert "mount no volume" in launch("--shared-filesystem", status=2).err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        *(
            ([flag, *value], f"{flag} is for TPU VMs")
            for flag, *value in map(
                str.split,
                (
                    *("--project mine", "--runtime-version a", "--create-flag a", "--internal-ip"),
                    *("--release", "--detach", "--stall-minutes 30", "--poll-seconds 0"),
                ),
            )
        ),
        (["--image", ""], "Name an image"),
        (["--name", "a" * 50], "up to 49 lower-case"),
        (["--zone", "us-west4"], "Name a zone"),
        (["--retries", -1], "Give 0 to 1000"),
        (["--slices", 0], "Set it to 1 or more"),
        (["--tpu", "v5e-8", "--slices", 2], "is one machine"),
        (["--node-selector", "pool"], "as KEY=VALUE"),
        (["--node-selector", f"{GOOGLE}gke-tpu-topology=2x2"], "follows from --tpu"),
        (["--service-account", "me@example.org"], "a Kubernetes service account"),
        (["--env", "WANDB_API_KEY=plain"], "in a Kubernetes Secret"),
        (["--env", "KEY=secret://My_Key"], "Name a Kubernetes Secret"),
        (["--batch-size", 20], "does not split"),
        (["--gin_file", "gs://bucket/large.gin"], "would lack its settings"),
        (["--gin.Hardware.tpu='v4-8'"], "Choose the slice with --tpu"),
    ],
    ids=str,
)
def test_wrong_input_is_refused_and_prints_no_manifest(dry_run, more, message):
    result = dry_run(*more, status=2)
    assert (message in result.err, result.out) == (True, ""), result.err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--gke"], "--gke needs --image"),
        (["--image", "a"], "--image is for GKE"),
        (["--service-account", "a"], "--service-account is for GKE"),
        (["--node-selector", "a=b"], "--node-selector is for GKE"),
        (["--tpu", "tpu7x-8"], "with Compute Engine and run `pegasus-jax pretrain`"),
        ([], "TPU VMs need --zone"),
    ],
    ids=str,
)
def test_each_kind_of_launch_needs_its_own_flags(command, more, message):
    assert message in command(*VM, "--tpu", "v5e-16", *more, status=2).err


def test_a_missing_kubectl_is_named(command):
    assert "needs kubectl" in command("pod", "status", "--gke", "--workdir", WORKDIR, status=2).err
