"""Checkpoints laid out as T5X's source writes them, from the weights of a T5 in Transformers."""

import os
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
import transformers
from flax import serialization, traverse_util

from pegasus_jax.checkpoints.arrays import digest
from pegasus_jax.errors import UserError
from pegasus_jax.interop.folders import Folder
from pegasus_jax.interop.t5x_format import open_t5x
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.runtime.paths import as_path
from tests import test_cloud_storage as cloud
from tests.interop.foreign import our_logits, random_ids, weights_at
from tests.interop.peers import transformers_logits
from tests.interop.t5s import save_small_t5
from tests.texts import everything_in

service, storage = cloud.service, cloud.storage

RENAMED = [
    (r"^shared\.weight", "token_embedder/embedding"),
    (r"^lm_head", "decoder/logits_dense"),
    (r"block\.0\..*relative_attention_bias\.weight", "relpos_bias/rel_embedding"),
    (r"(\w+)\.final_layer_norm\.weight", r"\1/\1_norm/scale"),
    (r"^(encoder.*)layer\.0\.layer_norm", r"\1pre_attention_layer_norm"),
    (r"^(decoder.*)layer\.0\.layer_norm", r"\1pre_self_attention_layer_norm"),
    (r"^(decoder.*)layer\.1\.layer_norm", r"\1pre_cross_attention_layer_norm"),
    (r"layer\.\d\.layer_norm", "pre_mlp_layer_norm"),
    (r"^(encoder.*)layer\.0\.SelfAttention", r"\1attention"),
    (r"layer\.0\.SelfAttention", "self_attention"),
    (r"layer\.1\.EncDecAttention", "encoder_decoder_attention"),
    (r"layer\.\d\.DenseReluDense", "mlp"),
    *((rf"\.{name[0]}\.", f".{name}.") for name in ("query", "key", "value", "out")),
    (r"block\.", "layers_"),
    (r"norm\.weight", "norm/scale"),
    (r"weight", "kernel"),
    (r"\.", "/"),
]
EMBEDDING = "token_embedder/embedding"
GIN = """\
from __gin__ import dynamic_registration
from not_installed.examples.t5 import network

# Macros:
ACTIVATIONS = ('gelu', 'linear')
MODEL = @models.EncoderDecoderModel()
TASK_FEATURE_LENGTHS = {'inputs': 512, 'targets': 114}

train/utils.DatasetConfig.batch_size = %BATCH_SIZE
optax.adamw.epsilon = 1e-08
network.T5Config.mlp_activations = \\
    %ACTIVATIONS
"""


def parameters_of(peer):
    renamed = {}
    for name, tensor in peer.named_parameters():
        for pattern, replacement in RENAMED:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor.detach().numpy() if name == EMBEDDING else tensor.detach().numpy().T
    return renamed


def save(parameters, step, layout="file", version=3, leaves=None):
    """Vectors stay in the msgpack file, and each matrix is a zarr folder of several chunks."""
    folder, tree = step / "state" if layout == "orbax" else step, {}
    folder.mkdir(parents=True)
    moments = {"state/param_states/token_embedder/embedding/v": np.ones((4, 4), np.int8)}
    for name, array in ({f"target/{k}": x for k, x in parameters.items()} | moments).items():
        place, chunks = name.replace("/", "."), [-(-size // 2) for size in array.shape]
        metadata = {"compressor": {"id": "gzip"}, "shape": [*array.shape], "chunks": chunks}
        spec = {"driver": "zarr", "dtype": array.dtype.name, "metadata": metadata}
        if array.ndim == 1:
            tree[name] = array
            continue
        here = {"kvstore": {"driver": "file", "path": str(folder / place)}}
        tensorstore.open(spec | here, create=True).result().write(array).result()
        tree[name] = {
            "file": spec | {"kvstore": {"driver": "file", "path": f"{place}/"}},
            "gcs": spec | {"kvstore": {"driver": "gcs", "bucket": "absent"}, "path": place},
            "orbax": f"PLACEHOLDER://{place}",
        }[layout]
    tree = traverse_util.unflatten_dict(tree | {"state/step": np.int32(7)} | (leaves or {}), "/")
    whole = tree if layout == "orbax" else {"version": version, "optimizer": tree}
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(whole))
    return step


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {form: save_small_t5(tmp_path_factory.mktemp("t5"), form) for form in ("t5", "v1.1")}


def load(folder):
    return transformers.T5ForConditionalGeneration.from_pretrained(
        folder, relative_attention_max_distance=128
    ).eval()


@pytest.fixture(scope="module")
def gated(originals):
    return parameters_of(load(originals["v1.1"]))


@pytest.fixture
def model_dir(originals, tmp_path):
    (folder := tmp_path / "model").mkdir()
    shutil.copy(originals["t5"] / "spiece.model", folder / "sentencepiece.model")
    return folder


@pytest.fixture
def step(gated, model_dir):
    return save(gated, model_dir / "checkpoint_1000")


@pytest.mark.parametrize("form", ["t5", "v1.1"])
def test_logits_equal_those_of_transformers(originals, model_dir, form):
    peer = load(originals[form])
    assert peer.config.num_heads * peer.config.d_kv != peer.config.d_model
    save(parameters := parameters_of(peer), model_dir / "checkpoint_5")
    assert ("decoder/logits_dense/kernel" in parameters) == (form == "v1.1")
    inputs, targets = random_ids(150, [140, 9]), random_ids(150, [6, 40], seed=1)
    expected = transformers_logits(peer, inputs, targets)[targets != 0]
    found = our_logits(model_dir, inputs, targets)[targets != 0]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("layout", ["gcs", "orbax"])
def test_every_layout_gives_the_same_weights(gated, step, layout):
    other = save(gated, step.with_name("checkpoint_2"), layout)
    assert digest(weights_at(other)) == digest(weights_at(step))


def test_bfloat16_is_widened(gated, model_dir):
    narrow = {name: array.astype(jnp.bfloat16) for name, array in gated.items()}
    wide = {name: array.astype(np.float32) for name, array in narrow.items()}
    one, other = save(narrow, model_dir / "checkpoint_1"), save(wide, model_dir / "checkpoint_2")
    assert digest(weights_at(one)) == digest(weights_at(other))


def test_a_model_directory_means_its_latest_finished_step(gated, step, command, tmp_path):
    for name in ("checkpoint_900", "checkpoint_2000.tmp-17"):
        save(gated, step.with_name(name))
    step.with_name("checkpoint_3000").mkdir()
    assert f"Using {step}" in command("import", step.parent, "--out", tmp_path / "ours").err
    stage = open_checkpoint(tmp_path / "ours").about.origin[-1]
    assert (stage["source_format"], stage["init_from"], stage["steps"]) == ("T5X", str(step), 1000)
    renamed = step.rename(step.with_name("kept"))
    assert digest(weights_at(renamed)) == digest(weights_at(tmp_path / "ours"))


@pytest.mark.parametrize("name", [EMBEDDING, "encoder/encoder_norm/scale"])
def test_the_digest_follows_every_array_and_not_the_path(gated, step, name):
    same = save(gated, step.with_name("checkpoint_1"))
    other = save(gated | {name: gated[name] + 1}, step.with_name("checkpoint_2"))
    first, second, third = (open_checkpoint(each).digest for each in (step, same, other))
    assert first == second != third


def test_a_vocabulary_is_needed_and_may_be_given(step, vocabulary):
    own = open_checkpoint(step).about.vocabulary
    (step.parent / "sentencepiece.model").unlink()
    with pytest.raises(UserError, match=f"Cannot use {step}. It has no vocabulary"):
        open_checkpoint(step)
    assert open_t5x(Folder(as_path(step)), own).about.vocabulary is own
    with pytest.raises(UserError, match="not of T5's kind"):
        open_t5x(Folder(as_path(step)), vocabulary)


def test_what_is_assumed_without_a_config_is_said(step, command):
    assert "Taking T5's usual" in command("inspect", step).err
    (step.parent / "config.gin").write_text(GIN)
    assert "Taking T5's usual" not in command("inspect", step).err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("network.T5Config.mlp_activations = ('silu', 'linear')", "mlp_activations to .*silu"),
        ("network.T5Config.mlp_activations = ['linear', 'gelu']", "mlp_activations"),
        ("network.T5Config.max_distance = 64", "max_distance to 64"),
        ("decoder/layers.LayerNorm.epsilon = 1e-5", "LayerNorm.epsilon"),
        ("network.T5Config.emb_dim = (", "not in gin's syntax"),
    ],
)
def test_a_config_that_computes_otherwise_is_refused(step, line, cause):
    (step.parent / "config.gin").write_text(f"{GIN}{line}\n")
    with pytest.raises(UserError, match=cause):
        open_checkpoint(step)


@pytest.mark.parametrize(
    ("more", "options", "cause"),
    [
        ({}, {"version": 1}, "version is 1"),
        ({EMBEDDING: np.ones((184, 16), np.uint16)}, {"version": 2}, "type uint16"),
        ({"encoder/encoder/relpos_bias/rel_embedding": np.ones((4, 3, 8))}, {}, "scalable_t5"),
        ({"encoder/layers_0/relpos_bias/rel_embedding": np.ones((4, 8))}, {}, "scalable_t5"),
        ({"encoder/prompt/prompt": np.ones((4, 16))}, {}, "holds encoder/prompt/prompt"),
        ({"decoder/relpos_bias/rel_embedding": np.ones((8, 4))}, {}, r"shape \(8, 4\)"),
        ({}, {"leaves": {f"target/{EMBEDDING}": None}}, "not an array"),
    ],
)
def test_other_models_are_refused_by_name(gated, model_dir, more, options, cause):
    with pytest.raises(UserError, match=cause):
        open_checkpoint(save(gated | more, model_dir / "checkpoint_1", **options))


def test_the_ocdbt_layout_is_refused_by_name(model_dir):
    state = model_dir / "checkpoint_1" / "state"
    tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{state}/"}).result()["a"] = b"1"
    with pytest.raises(UserError, match="OCDBT"):
        open_checkpoint(model_dir)


@pytest.mark.parametrize("start", ["../checkpoint_1000", "{step}"])
def test_a_spec_cannot_lead_outside_its_folder(gated, step, start):
    place = f"{start.format(step=step)}/target.token_embedder.embedding"
    leaf = {"driver": "zarr", "metadata": {}, "kvstore": {"driver": "file", "path": place}}
    other = save(gated, step.with_name("checkpoint_2"), leaves={f"target/{EMBEDDING}": leaf})
    with pytest.raises(UserError, match="outside its folder"):
        open_checkpoint(other)


@pytest.mark.parametrize("name", ["checkpoint", ".zarray", "1.0"])
@pytest.mark.parametrize("is_cut", [True, False])
def test_a_file_that_is_cut_or_missing_is_never_read_as_zeros(step, name, is_cut):
    file = step / name if name == "checkpoint" else step / "target.token_embedder.embedding" / name
    if is_cut:
        os.truncate(file, file.stat().st_size // 2)
    else:
        file.unlink()
    with pytest.raises(UserError, match=r"damaged|no checkpoint in"):
        weights_at(step)


def test_a_model_directory_is_no_work_directory(step, micro, command):
    before = everything_in(step.parent)
    for folder in (step, step.parent):
        arguments = [*micro.finetune, *micro.model, "--workdir", folder]
        assert "holds a model" in command(*arguments, status=2).err
    assert everything_in(step.parent) == before


@pytest.mark.slow
class TestInNamespace:
    __test__ = cloud.INSIDE not in os.environ

    def test_cloud_storage(self, tmp_path):
        cloud.run_in_namespace(f"{__file__}::TestCloudStorage", tmp_path)


class TestCloudStorage:
    __test__ = cloud.INSIDE in os.environ

    def test_a_model_directory_at_the_top_of_a_bucket(self, storage, step):
        # The bucket has another model's file of this name, which would come first.
        (step.parent / "sentencepiece.model").rename(step.parent / "spiece.model")
        for file in filter(os.path.isfile, step.parent.rglob("*")):
            storage.put(str(file.relative_to(step.parent)), file.read_bytes())
        assert digest(weights_at(cloud.GS)) == digest(weights_at(step))
        assert open_checkpoint(cloud.GS).digest == open_checkpoint(step).digest
