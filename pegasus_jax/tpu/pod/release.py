"""Giving a slice back, and saying what it costs until then."""

import shlex

from pegasus_jax.errors import require
from pegasus_jax.tpu.pod.gcloud import Found, Gcloud
from pegasus_jax.tpu.pod.job import Job
from pegasus_jax.tpu.pod.workers import Workers


def release(job: Job, cloud: Gcloud, workers: Workers, found: Found, *, was_kept: bool) -> None:
    """A slice that was left up may have another job, so it goes only on its workers' word."""
    require(
        found.is_ours,
        f"This job did not create the slice {job.request}, and so does not delete it.",
    )
    reports = workers.ask(found, "report", f"{job.token}-0-install", {}) if found.is_active else []
    require(
        not any(report.runs_another_job(job) for report in reports),
        f"Another job is running on {job.request}, so it is not deleted. Stop that job first.",
    )
    require(
        bool(reports) or not (was_kept and found.is_active),
        f"No worker of {job.request} answers, so it is not deleted: another job may be running "
        f"there. {workers.complaint}\nTo delete it anyway: {shlex.join(cloud.delete_command())}",
    )
    cloud.delete()


def cost_notice(job: Job, found: Found | None) -> str:
    if not found:
        return f"There is no slice {job.request.name}, so it costs nothing."
    remedy = f"{job.command('delete')} deletes it."
    if not found.is_ours:
        remedy = "This job did not create it: delete it where it was created."
    if found.is_going:
        cost = "is being taken down"
    elif found.is_lost:
        cost = "has no chips, but may hold quota"
    elif found.state in ("ACCEPTED", "WAITING_FOR_RESOURCES", "CREATING", "PROVISIONING"):
        cost = "will be costing money as soon as it is granted"
    else:
        cost = "is still costing money"
    return f"The slice {job.request} is {found.state} and {cost}. {remedy}"


def unknown_cost_notice(job: Job) -> str:
    return f"The slice {job.request} may still be costing money. See {job.command('status')}."
