"""The process in which `sweep` runs its stages."""

from pegasus_jax.cli import console
from pegasus_jax.cli.main import main
from pegasus_jax.memory import keep_freed_memory

if __name__ == "__main__":
    console.set_up()
    keep_freed_memory()  # A stage would be too late: threads that have run keep their arenas.

    from pegasus_jax.studies.sweep.worker import serve

    serve(main)
