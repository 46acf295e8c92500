import os
import subprocess
import sys


def test_a_machine_without_tpus_never_loads_their_library():
    code = (
        "import jax; from pegasus_jax import hosts; hosts.connect(); jax.devices(); "
        "assert 'libtpu.so' not in open('/proc/self/maps').read()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
