import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nsbench.recording import record_buffer

BITS = np.random.default_rng(0).integers(2**32, size=(5, 3, 2, 3), dtype=np.uint32)
SCALARS = BITS[..., 0, 0]
RECORDS = {  # [steps, seeds, ...]
    "matrix": BITS.view(np.float32),
    "empty": np.zeros((5, 3, 0), np.float32),
    "special": np.resize(np.float32([np.nan, -0.0, np.inf, 1e-42]), (5, 3)),
    "half": (SCALARS % 100).astype(jnp.bfloat16),
    "flag": SCALARS % 2 > 0,
    "signed": SCALARS.astype(np.int8),
    "unsigned": SCALARS,
}


class UnreadableBlock:
    def __len__(self):
        return 3

    def __array__(self, *_, **__):
        raise AssertionError("This block must remain on the device.")


@pytest.fixture(scope="module")
def chunk():
    """Returns a layout, and the blocks of a chunk of 5 steps in a buffer for 9."""

    def write_chunk(records):
        buffers = layout.allocate_buffers()
        for step in range(5):
            buffers = layout.write_step(buffers, {k: x[step] for k, x in records.items()}, step)
        return layout.split_buffers(buffers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record_buffer, "_MAX_CHUNK_STEPS", 9)
        patch.setattr(record_buffer, "_TRANSFER_BYTES", 200)
        shapes = {name: x[0] for name, x in RECORDS.items()}
        layout = record_buffer.RecordLayout(shapes, {x: x == "matrix" for x in RECORDS}, 3)
        return layout, jax.jit(write_chunk)(RECORDS)


def test_read_steps_restores_every_dtype_bit_for_bit(chunk):
    layout, blocks = chunk
    for name, actual in layout.read_steps(blocks, 5, 2, with_trace=True).items():
        expected = RECORDS[name][:, :2].swapaxes(0, 1)
        expected = expected.astype(np.float32) if name == "half" else expected
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()


def test_read_steps_transfers_only_the_required_blocks(chunk):
    layout, blocks = chunk
    assert [len(block) for block in blocks[0]] == [3, 3, 3]
    blocks = [[*blocks[0][:2], UnreadableBlock()], [UnreadableBlock()]]
    assert layout.read_steps(blocks, 5, 2, with_trace=False)["matrix"] is None
