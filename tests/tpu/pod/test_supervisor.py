"""The supervisor's decisions, with the real agent and a job that acts out a plan."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from pegasus_jax.tpu.pod import attempts
from pegasus_jax.tpu.pod.records import Records
from pegasus_jax.tpu.pod.workers import Workers
from tests.tpu.pod import stand_in
from tests.tpu.pod.cloud import LAUNCH, wait_until

pytestmark = pytest.mark.slow

QUOTA = "ERROR: RESOURCE_EXHAUSTED: Quota 'TPUV4PodPerProjectPerZone' exhausted. Limit 0 in zone"
NO_CAPACITY = 'There is no more capacity in the zone "us-central2-b"'
OFFLINE = "ERROR: gcloud crashed (ConnectionError): Max retries exceeded"


@pytest.fixture
def when_training(monkeypatch):
    """Does something once, in the supervisor, when the job has shown a step."""
    ask, actions = Workers.ask, []

    def asking(*arguments):
        reports = ask(*arguments)
        if actions and any("step" in report.log for report in reports):
            actions.pop()()
        return reports

    monkeypatch.setattr(Workers, "ask", asking)
    return actions.append


def interrupt():
    raise KeyboardInterrupt


def test_a_job_runs_to_its_end_and_the_slice_is_kept_until_deleted(cloud, launch, pod):
    cloud.plan("step chatter|")
    cloud.faults("create", {"states": ["WAITING_FOR_RESOURCES", "A_NEW_STATE", "ACTIVE"]})
    result = launch("--reserved")
    assert "which is A_NEW_STATE" in result.err
    assert "is still costing money" in result.err
    assert cloud.starts() == [1, 1]
    assert "--reserved" in cloud.calls("create")[0]
    assert [each[-3:] for each in cloud.noted("installs")] == 2 * [
        ["--constraint", "requirements.lock", ".[tpu]"]
    ]
    # The log needs several reports, and has each line once.
    chatter = [line.split() for line in pod("logs").out.splitlines() if "] line " in line]
    assert [(int(words[-3]), words[-1]) for words in chatter] == [(i, "é") for i in range(300)]
    facts = pod("status", "--json").json
    assert (facts["state"], facts["step"], facts["slice_state"]) == ("done", 10, "ACTIVE")

    assert "still has the slice" in launch("--spot", status=2).err
    assert "costs nothing" in pod("delete").err
    assert not cloud.slice.exists()


def test_preemptions_of_every_kind_use_up_no_retry(cloud, launch, pod):
    cloud.plan("step preempt wait|wait", "wait|preempt-node 1", "75|wait", "wait|reboot", "step")
    # The new slice is refused for the old one's quota, and then for want of capacity.
    cloud.faults("create", {}, {"before": QUOTA}, {"states": ["FAILED"], "error": NO_CAPACITY})
    result = launch("--spot", "--retries", 0, "--release")
    assert cloud.starts() == [5, 5]
    assert (len(cloud.calls("create")), len(cloud.calls("delete"))) == (5, 4)
    assert len(cloud.noted("installs")) == 6  # Once on each worker of each slice.
    assert pod("status", "--json").json["preemptions"] == 2
    assert "costs nothing" in result.err


def test_a_failure_is_retried_a_few_times_for_each_new_checkpoint(cloud, launch):
    cloud.plan("wait|1", "wait|save 1", "wait|1")
    result = launch("--retries", 1, status=1)
    assert cloud.starts() == [3, 3]
    assert "exited with 1" in result.err
    assert "Giving up after 2 failure(s)" in result.err
    assert "is still costing money" in result.err


def test_a_configuration_error_is_never_retried(cloud, launch):
    cloud.plan("1|2")
    assert "refused the configuration" in launch("--release", status=2).err
    assert cloud.starts() == [1, 1]
    assert not cloud.slice.exists()


def test_a_failed_install_starts_no_training(cloud, launch):
    cloud.plan("step")
    cloud.faults("install", *3 * [{"before": "No space left on device"}])
    result = launch("--retries", 1, status=1)
    assert result.err.count("No space left on device") == 2
    assert "The install exited with 1" in result.err
    assert cloud.starts() == []
    launch("--retries", 1)
    assert (cloud.starts(), len(cloud.calls("create"))) == ([1, 1], 1)


@pytest.mark.parametrize("fault", [{"before": QUOTA}, {"states": ["FAILED"], "error": QUOTA}])
def test_a_quota_error_ends_the_launch_with_the_remedy(cloud, launch, fault):
    cloud.faults("create", fault)
    result = launch(status=2)
    assert "Ask for more TPU quota" in result.err
    assert "costs nothing" in result.err
    assert len(cloud.calls("create")) == 1


def test_a_lost_connection_starts_nothing_twice(cloud, launch, pod):
    cloud.plan("step|")
    cloud.faults("describe", {"before": OFFLINE})
    assert "nothing was started" in launch(status=1).err
    cloud.faults("create", {"after": OFFLINE})
    cloud.faults("scp", {"before": OFFLINE}, {"before": "SSH Key is not present in the SSH agent"})
    cloud.faults("describe", *5 * [{}], *3 * [{"before": OFFLINE}])
    cloud.faults("ssh", *4 * [{}], *5 * [{"after": "Connection reset by peer"}, {}])
    result = launch("--retries", 0)
    assert "0 of 2 worker(s) answer" in result.err
    assert (cloud.starts(), len(cloud.calls("create"))) == ([1, 1], 1)
    assert pod("logs").out.count("step 10/100") == 1


def test_a_stalled_job_is_killed_and_restarted(cloud, launch, monkeypatch):
    cloud.plan("deaf step wait", "step")
    # Only a job that has shown its step is short of time, however slow this machine is.
    stalled_for = attempts.StallWatch.stalled_for

    def hurried(watch, reports, now):
        is_stuck = watch._has_stepped and cloud.starts() == [1, 1]
        return stalled_for(watch, reports, now + 1e6 * is_stuck)

    monkeypatch.setattr(attempts.StallWatch, "stalled_for", hurried)
    monkeypatch.setattr(attempts, "_SECONDS_TO_SAVE", 0.5)
    assert "The job has stalled" in launch().err
    assert cloud.starts() == [2, 2]


def test_a_slice_with_a_dead_worker_is_replaced(cloud, launch, monkeypatch):
    cloud.plan("wait|unreachable wait", "step")
    patience = property(lambda self: 0 if any(cloud.slice.glob("*/*/unreachable")) else 600)
    monkeypatch.setattr(attempts.Attempts, "patience", patience)
    assert "1 of 2 worker(s) answer" in launch().err
    assert (cloud.starts(), len(cloud.calls("create"))) == ([2, 2], 2)


def test_a_job_that_trains_on_is_left_alone_while_ssh_is_down(cloud, launch, monkeypatch):
    cloud.plan("wait|unreachable wait")
    beats = []

    def heartbeat(records):
        beats.append(None)
        if len(beats) == 3:
            next(cloud.slice.glob("*/*/unreachable")).unlink()
            cloud.go()
        return len(beats)

    patience = property(lambda self: 0 if any(cloud.slice.glob("*/*/unreachable")) else 600)
    monkeypatch.setattr(attempts.Attempts, "patience", patience)
    monkeypatch.setattr(Records, "training_heartbeat", heartbeat)
    launch()
    assert (len(beats), cloud.starts(), cloud.calls("delete")) == (3, [1, 1], [])


def test_running_again_attaches_and_changes_need_a_stop(cloud, launch, pod, when_training):
    cloud.plan("step wait", "step")
    when_training(interrupt)
    result = launch("--steps", 100, status=130)
    assert "nothing supervises it" in result.err
    assert "is still costing money" in result.err
    assert "Training.steps: 100 -> 200" in launch("--steps", 200, status=2).err
    when_training(interrupt)
    assert "attaches" in launch("--steps", 100, status=130).err
    assert "Stopped." in pod("stop").err
    assert cloud.starts() == [1, 1]
    launch("--steps", 200)
    assert "Training.steps = 200" in cloud.noted("starts-1")[1]["gin"]
    assert len(cloud.calls("create")) == 1


def test_stopping_takes_a_waiting_request_out_of_the_queue(cloud, launch, workdir, monkeypatch):
    cloud.faults("create", {"states": ["WAITING_FOR_RESOURCES"]})
    monkeypatch.setattr(Records, "stop_is_requested", lambda _: cloud.slice.exists())
    assert "costs nothing" in launch(status=75).err
    assert len(cloud.calls("delete")) == 1


def test_a_slice_that_was_deleted_by_hand_is_not_brought_back(cloud, launch, when_training):
    cloud.plan("step wait")
    when_training(lambda: stand_in.queued_resource("delete", cloud.slice, {"force": ""}, {}))
    assert "was deleted" in launch(status=75).err
    assert len(cloud.calls("create")) == 1


@pytest.mark.parametrize("flags", [{}, {"without-queue": "yes"}])
def test_a_slice_of_someone_else_is_used_and_never_deleted(cloud, launch, pod, flags):
    cloud.add_foreign_slice(**flags)
    cloud.plan("step", "preempt wait|wait")
    assert "is 1 x v4-16, not 1 x v4-8" in launch("--tpu", "v4-8", status=2).err
    assert "is still costing money" in launch("--release").err
    assert "did not create" in pod("delete", status=2).err
    assert "does not replace it" in launch("--release", status=1).err
    assert cloud.calls("create") == cloud.calls("delete") == []


def test_two_jobs_never_share_a_slice(cloud, launch, pod, command, tmp_path, when_training):
    cloud.plan("", "step wait")
    launch()
    other = ("--workdir", tmp_path / "other")
    when_training(interrupt)
    launch(*other, status=130)
    assert "Another job is running" in launch(status=2).err
    assert "Another job is running" in pod("delete", status=2).err
    cloud.go()
    command("pod", "attach", *other)
    assert cloud.starts() == [2, 2]


def test_a_supervisor_that_was_replaced_stands_by(
    cloud, launch, workdir, when_training, monkeypatch
):
    cloud.plan("step wait")
    lease = workdir / "pod" / "lease.json"
    other = {"token": "theirs", "pid": 7, "host": "elsewhere"}
    when_training(lambda: lease.write_text(json.dumps(other)))
    monkeypatch.setattr(Records, "log_from", lambda *_: interrupt())
    result = launch(status=130)
    assert "supervised by process 7 on elsewhere. Following its log." in result.err
    assert "nothing supervises it" not in result.err
    assert json.loads(lease.read_text()) == other


def test_several_slices_get_the_same_words_and_paths(cloud, launch, workdir, monkeypatch):
    cloud.plan("step")
    Path("my lib").mkdir()
    Path("my lib/pod_by_name.py").write_text("# Mine.")
    monkeypatch.syspath_prepend("my lib")
    note = """it's "$(a)" = `b`; \\ é"""
    launch("--tpu", "v4-8", "--slices", 2, "--module", "pod_by_name", "--env", f"NOTE={note}")
    (first,), (second,) = cloud.noted("starts-0"), cloud.noted("starts-1")
    assert first["environment"]["HOME"] != second["environment"]["HOME"]
    assert (first["arguments"], first["folder"]) == (second["arguments"], second["folder"])
    assert first["arguments"][:2] == ["pretrain", f"--workdir={workdir}"]
    assert first["environment"]["NOTE"] == note
    shipped = Path(first["environment"]["PYTHONPATH"], "pod_by_name.py").resolve()
    assert (shipped.is_relative_to(cloud.slice), shipped.read_text()) == (True, "# Mine.")
    assert {call[4] for call in cloud.calls("ssh")} == {"pegasus@pod-0", "pegasus@pod-1"}
    assert "Hardware.slices = 2" in cloud.noted("starts-0")[0]["gin"]


def test_a_detached_supervisor_is_named_replaced_and_stopped(cloud, launch, pod, workdir):
    cloud.plan("step wait")
    holder = Records(workdir).supervisor
    result = launch("--detach", "--poll-seconds", 0.3)
    first = holder()
    try:
        assert f"supervised by process {first['pid']} on {first['host']}" in result.err
        wait_until(lambda: cloud.starts() == [1, 1])
        assert str(first["pid"]) in pod("status").out
    finally:
        os.kill(first["pid"], signal.SIGKILL)
    script = [LAUNCH / "tpu_finetune.sh", "attach", "--workdir", workdir]
    with subprocess.Popen(script, stderr=subprocess.PIPE, text=True) as second:
        try:
            wait_until(lambda: holder()["pid"] == second.pid)
            result = pod("stop")
            assert "Stopped." in second.communicate(timeout=600)[1]
        finally:
            second.kill()
    assert "is still costing money" in result.err
    assert (second.returncode, cloud.starts()) == (75, [1, 1])
