"""The process in which `sweep` runs its stages."""

from pegasus_jax.cli import console
from pegasus_jax.cli.main import main

if __name__ == "__main__":
    console.set_up()

    from pegasus_jax.studies.sweep.worker import serve

    serve(main)
