import pytest

from pegasus_jax.tpu.pod.stalls import StallWatch
from pegasus_jax.tpu.pod.workers import Report, merged_lines

STEP = "step 7/100: loss 1.0\n"


def report(log="", cpu_seconds=0.0, host="t1v-n-5e-w-0"):
    return Report(host, host, "task", True, False, None, cpu_seconds, log, 0, False)


@pytest.mark.parametrize(
    ("first", "later", "cores", "earlier_stalls", "stalled_at"),
    [
        (STEP, STEP, 0, 0, None),
        (STEP, "step 7, validation: loss 1.0\n", 0, 0, None),
        (STEP, "", 0, 0, 31),
        (STEP, "", 0, 1, 61),
        (STEP, "", 0, 9, 121),
        (STEP, "warning: Could not renew lease.json\n", 0, 0, 31),
        (STEP, "", 1, 0, 121),  # A long validation or save, or a hang that spins.
        (STEP, "", 1, 9, 121),
        ("", "", 0, 0, 31),
        ("", "", 1, 0, 121),  # Indexing or compiling.
        ("", "warning: Still waiting for the other hosts.\n", 0, 0, 121),
        ("", "warning: Still waiting for the other hosts.\n", 1, 9, 121),
    ],
)
def test_the_minute_at_which_a_job_has_stalled(first, later, cores, earlier_stalls, stalled_at):
    watch = StallWatch(30 * 60, 0, has_stepped=False)
    stalls = (
        minute
        for minute in range(1000)
        if watch.stalled_for(
            [report(later if minute else first, 500 + 60 * minute * cores), report(host="w-1")],
            60 * minute,
            earlier_stalls,
        )
    )
    assert next(stalls, None) == stalled_at


def test_what_workers_say_alike_is_shown_once():
    reports = [report(text, host=f"t1v-n-5e-w-{i}") for i, text in enumerate(["a\nb\n", "c", "c"])]
    assert merged_lines(reports) == ["[w-0] a", "[w-0] b", "[w-1 +1] c"]
