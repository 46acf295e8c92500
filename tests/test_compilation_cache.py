import jax
import pytest

from pegasus_jax import paths
from pegasus_jax.compilation_cache import keep_compiled_programs


@pytest.fixture
def folder_for(monkeypatch, tmp_path):
    """Where the cache goes, for a work directory and a number of hosts."""
    setting = "jax_compilation_cache_dir"
    before = jax.config.values[setting]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def choose(workdir, hosts, given=None):
        monkeypatch.setattr(jax, "process_count", lambda: hosts)
        jax.config.update(setting, given)
        keep_compiled_programs(workdir and paths.as_path(workdir))
        return jax.config.values[setting]

    yield choose
    jax.config.update(setting, before)


def test_one_machine_shares_its_cache_between_runs(folder_for, tmp_path):
    assert folder_for("/runs/a", 1) == folder_for(None, 1) == f"{tmp_path}/pegasus-jax/compiled"


def test_several_hosts_and_cloud_jobs_keep_it_in_the_work_directory(folder_for):
    assert folder_for("/runs/a", 2) == "/runs/a/compiled"
    assert folder_for("gs://bucket/a", 1) == "gs://bucket/a/compiled"
    assert folder_for(None, 2) is None


def test_the_users_choice_stays(folder_for):
    assert folder_for("gs://bucket/a", 2, given="/mine") == "/mine"


def test_a_home_that_cannot_be_written_means_no_cache(folder_for, tmp_path):
    (tmp_path / "pegasus-jax").write_text("a file")
    assert folder_for("/runs/a", 1) is None
