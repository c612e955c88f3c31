"""The config overrides of each layout of four ranks."""

LAYOUTS = {
    "hybrid": {"PARALLEL.STRATEGY": "fsdp", "PARALLEL.FSDP.SHARD_SIZE": 2},
    "tensor+replicas": {"PARALLEL.TENSOR.SIZE": 2},
    "tensor+fsdp": {"PARALLEL.STRATEGY": "fsdp", "PARALLEL.TENSOR.SIZE": 2},
    "tensor": {"PARALLEL.TENSOR.SIZE": 4},
    "replicas": {"PARALLEL.STRATEGY": "fsdp", "PARALLEL.FSDP.SHARD_SIZE": 1},
}
MAIN = ["hybrid", "tensor+replicas", "tensor+fsdp"]


def words_of(layout):
    """Return the overrides as words of a command line."""
    return [str(word) for pair in LAYOUTS[layout].items() for word in pair]
