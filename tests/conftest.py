import gc
import logging
import os
import types
from pathlib import Path

import pytest

# Set before JAX or TensorFlow loads; commands started by tests inherit them.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    NO_GCE_CHECK="true",
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",  # A request that no mock catches stays here.
    HF_UPDATE_DOWNLOAD_COUNTS="0",  # `datasets` would report each load to a bucket.
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="8",
    TF_CPP_MIN_LOG_LEVEL="3",
)
os.environ.pop("PEGASUS_VOCAB", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command would compile the package anew.
gc.set_threshold(20_000)

# No test may reach a developer's own trackers, or the makers of the clients.
for _name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
    del os.environ[_name]
os.environ.update(
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_MACHINE_INFO="true",  # Its probes include a cloud's metadata server.
    WANDB__DISABLE_STATS="true",
    WANDB__STATS_COREWEAVE_METADATA_BASE_URL="http://127.0.0.1:9",
    MLFLOW_DISABLE_TELEMETRY="true",
)


def pytest_collection_modifyitems(items):
    """The manual's commands take longest, and would otherwise run last and alone."""
    items.sort(key=lambda item: item.name != "test_the_commands_and_programs_run")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, pytestconfig):
    """The same for all workers of one run of the tests."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(pytestconfig, "workerinput") else own


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PEGASUS_TEST_DATA")
    if not folder:
        pytest.skip("PEGASUS_TEST_DATA is not set, so the public data sets are not at hand")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(pytestconfig):
    """Many tests, and the processes that they start, compile the same small programs.

    All workers and later runs share the cache, whose keys cover the program and the compiler.
    """
    import jax

    options = {
        "jax_compilation_cache_dir": str(pytestconfig.rootpath / ".pytest_cache" / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session")
def vocab_file(shared_folder):
    from pegasus_jax.text.vocabulary_training import train_vocabulary
    from tests.jobs import made_once
    from tests.texts import documents

    def make(folder):
        texts = [*documents(300), "今天下雨。明天天晴。后天下雨。 Größe <>/_ 0123456789 " * 20]
        (folder / "spiece.model").write_bytes(train_vocabulary(texts, 88).model)

    return made_once(shared_folder / "vocabulary", make) / "spiece.model"


@pytest.fixture(scope="session")
def vocabulary(vocab_file):
    from pegasus_jax.text.vocabulary import Vocabulary

    return Vocabulary.load(vocab_file)


@pytest.fixture(scope="session")
def released_vocabulary(real_data):
    from pegasus_jax.text.vocabulary import Vocabulary

    return Vocabulary.load(real_data / "released" / "spiece.model")


@pytest.fixture
def prefers_cudnn(monkeypatch):
    """In bfloat16, "auto" chooses as on a recent GPU. The kernel is emulated."""
    from dataclasses import replace

    from pegasus_jax.model.kernels import choice

    def as_on_a_gpu(runtime, *sizes, kernel_name=choice.kernel_name):
        return kernel_name(replace(runtime, platform="gpu"), *sizes)

    monkeypatch.setattr(choice, "kernel_name", as_on_a_gpu)
    monkeypatch.setattr(choice, "cuda_generation", lambda _: 9)
    monkeypatch.setattr(choice, "failed", set())


@pytest.fixture
def command(capfd):
    """Runs `pegasus-jax` in this process, and checks its exit status."""
    from pegasus_jax.cli.main import main
    from tests.jobs import Result

    def run(*arguments, status=0):
        capfd.readouterr()
        try:
            found = main([str(each) for each in arguments])
        except SystemExit as done:  # After --help.
            found = done.code
        result = Result(found, *capfd.readouterr())
        assert result.status == status, result.err
        return result

    yield run
    logger = logging.getLogger("pegasus_jax")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def micro(shared_folder, vocab_file):
    """Arguments for the smallest runs that still use every part."""
    from tests.jobs import MicroRuns

    return MicroRuns(shared_folder / "micro", vocab_file)


@pytest.fixture(scope="session")
def small_checker(shared_folder):
    """A T5 with random weights."""
    from tests.interop.t5s import save_small_t5
    from tests.jobs import made_once

    answers = "Yes", "No", "1", "0"
    return made_once(shared_folder / "checker", lambda x: save_small_t5(x, words=answers))


@pytest.fixture
def literal(small_checker):
    """A checker that believes a claim whose words the premise has. It notes what it reads."""
    from pegasus_jax import Checker
    from pegasus_jax.text.words import split_words

    found = types.SimpleNamespace(name=small_checker, asked=[])

    def probabilities(_, pairs, after_batch=None):
        found.asked += dict.fromkeys(pairs)
        lacked = (set(split_words(claim)) - set(split_words(text)) for text, claim in pairs)
        return [0.9 / (1 + 2 * len(words)) for words in lacked]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checker, "probabilities", probabilities)
        yield found
