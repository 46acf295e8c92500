from pegasus_jax.cli.main import run

run()
