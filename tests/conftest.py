import os
from pathlib import Path

import pytest

# Set before JAX or TensorFlow loads; commands started by tests inherit them.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    TF_CPP_MIN_LOG_LEVEL="3",
)
os.environ.pop("PEGASUS_VOCAB", None)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PEGASUS_TEST_DATA")
    if not folder:
        pytest.skip("PEGASUS_TEST_DATA is not set, so the public data sets are not at hand")
    return Path(folder).resolve()
