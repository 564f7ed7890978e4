"""ZeRO-3's partition rule: rank r of W holds flat[r*k : (r+1)*k], k = ceil(n / W), padded with zeros."""


def partition_size(elements: int, world_size: int) -> int:
    return -(-elements // world_size)


def partition_range(elements: int, process_rank: int, world_size: int) -> range:
    """The elements that a rank holds, without its padding."""
    size = partition_size(elements, world_size)
    return range(min(process_rank * size, elements), min((process_rank + 1) * size, elements))


def rank_file_name(process_rank: int, world_size: int) -> str:
    return f"rank-{process_rank:05d}-of-{world_size:05d}.safetensors"
