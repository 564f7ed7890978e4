"""Ways to spoil a rank's file. Each takes it and another model's shards, and returns a word of the error."""

import shutil

RANK_FILE = "rank-00001-of-00002.safetensors"


def _flip_a_bit(path, _):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    return "damaged"


def _cut(path, _):
    path.write_bytes(path.read_bytes()[:-10])
    return "cut short"


def _empty(path, _):
    path.write_bytes(b"")
    return "cut short"


def _remove(path, _):
    path.unlink()
    return "missing"


def _from_another_model(path, other):
    shutil.copy(other / path.name, path)
    return "foreign"


def _from_another_rank(path, _):
    shutil.copy(path.with_name("rank-00000-of-00002.safetensors"), path)
    return "foreign"


DAMAGE = {
    spoil.__name__.strip("_"): spoil
    for spoil in (_flip_a_bit, _cut, _empty, _remove, _from_another_model, _from_another_rank)
}
