"""A real Jupyter kernel."""

import contextlib
import os
import sys
from pathlib import Path

import nbformat
import pandas as pd
from jupyter_client import KernelManager

from tests.hub_stand_in import serving
from tests.texts import documents, pairs

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tour.ipynb"


class Cell(list):
    """The messages that one cell sent."""

    def of(self, *kinds):
        return [each["content"] for each in self if each["msg_type"] in kinds]

    @property
    def printed(self):
        return "".join(each["text"] for each in self.of("stream"))

    @property
    def warned(self):
        return "".join(each["text"] for each in self.of("stream") if each["name"] == "stderr")

    @property
    def html(self):
        shown = self.of("display_data", "update_display_data", "execute_result")
        return [each["data"].get("text/html", "") for each in shown]

    @property
    def error(self):
        return "\n".join(line for each in self.of("error") for line in each["traceback"])


@contextlib.contextmanager
def kernel(folder, python=(sys.executable,), **variables):
    """Yields a function that runs a cell. What the kernel itself prints is in kernel.log."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "IPYTHONDIR": str(folder / "ipython")}
    del environment["TF_CPP_MIN_LOG_LEVEL"]  # As a user has it.
    environment.pop("PYTEST_CURRENT_TEST", None)  # Or the kernel would hide native output.
    manager = KernelManager(connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv = [*python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    with open(folder / "kernel.log", "w") as log:
        manager.start_kernel(cwd=folder, env=environment | variables, stdout=log, stderr=log)
    client = manager.client()
    client.start_channels()

    def run(code, interrupt_at=None):
        cell = Cell()

        def note(message):
            nonlocal interrupt_at
            cell.append(message)
            if interrupt_at and interrupt_at in "".join(Cell([message]).html):
                interrupt_at = None
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=note, timeout=900, stop_on_error=False)
        return cell

    try:
        client.wait_for_ready(120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def run_the_tour(folder, model, checker, emails, **options):
    """Returns its cells."""
    sources = [x.source for x in nbformat.read(NOTEBOOK, 4).cells if x.cell_type == "code"]
    (data := folder / "emails" / "data").mkdir(parents=True)
    for split, rows in emails.items():
        pd.DataFrame(rows).to_parquet(data / f"{split}-00000-of-00001.parquet")
    with serving(folder / "hub") as hub, kernel(folder, **hub.variables, **options) as run:
        hub.push("google-t5/t5-small", model)
        hub.push("google/flan-t5-base", checker)
        hub.push("Yale-LILY/aeslc", data.parent)
        cells = []
        for source in sources:
            cells.append(run(source))
            assert not cells[-1].error, f"{source}\n{cells[-1].error}"
    return cells


def made_up_emails():
    return {
        split: [
            {"email_body": body, "subject_line": pair["summary"]}
            for body, pair in zip(documents(count, seed, (3, 4)), pairs(count, seed), strict=True)
        ]
        for seed, (split, count) in enumerate({"train": 120, "validation": 16, "test": 16}.items())
    }
