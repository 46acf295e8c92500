import numpy as np
import pytest

from pegasus_jax.data.packing import Example, Layout, pack_all


def unpack(batch):
    for row in range(len(batch["inputs"])):
        for segment in range(1, batch["input_segments"][row].max() + 1):
            sides = {s: batch[f"{s}_segments"][row] == segment for s in ("input", "target")}
            for side, where in sides.items():
                assert batch[f"{side}_positions"][row, where].tolist() == [*range(where.sum())]
            yield (
                batch["inputs"][row, sides["input"]].tolist(),
                batch["targets"][row, sides["target"]].tolist(),
                batch["mlm_targets"][row, sides["input"]].tolist(),
            )


@pytest.mark.parametrize("pack", [True, False])
def test_batches_hold_every_example_whole(pack):
    rng = np.random.default_rng(0)
    sizes = zip(rng.integers(1, 33, 500), rng.integers(1, 9, 500), strict=True)
    examples = [Example(*(rng.integers(1, 999, n) for n in (i, t, i))) for i, t in sizes]
    batches = list(pack_all(examples, Layout(8, 32, 16, pack, mlm=True)))
    found = [example for batch in batches for example in unpack(batch)]
    assert sorted(found) == sorted(tuple(ids.tolist() for ids in e[:3]) for e in examples)
    for batch in batches:
        assert ((batch["inputs"] > 0) == (batch["input_segments"] > 0)).all()
    fewest_rows = sum(len(example.inputs) for example in examples) / 32
    assert len(batches) * 8 < 1.15 * fewest_rows if pack else len(batches) == 63
