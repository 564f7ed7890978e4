"""Find a race that Triton's pipeliner can make on Hopper, in a kernel's TTGIR.

A loop copies tiles ahead into a ring of buffers, and lets a `wgmma` run on into the next round. That needs a spare
buffer, which Triton 3.6 and 3.9 leave out if the tile has a second use. The next copy then lands on what is being read.
"""

import re

_VALUE = r"%[\w.]+"


def rings_overwritten_while_read(ttgir):
    ring_of, spare, reading, raced = {}, {}, [], set()
    for line in ttgir.splitlines():
        values = re.findall(_VALUE, line)
        if re.match(rf"\s*{_VALUE}(:\d+)? = ", line):
            ring_of.pop(values[0], None)  # Loops that follow each other use the same names.
        rings = [ring_of[value] for value in values if value in ring_of]
        if size := re.search(r"ttg\.local_alloc : \(\) -> !ttg\.memdesc<(\d+)x", line):
            ring_of[values[0]], spare[values[0]] = values[0], int(size[1])
        elif "ttg.memdesc_" in line and rings:
            ring_of[values[0]] = rings[0]
        elif "ttng.warp_group_dot_wait" in line:
            reading = reading[max(len(reading) - int(re.search(r"pendings = (\d+)", line)[1]), 0) :]
        elif "ttng.warp_group_dot " in line and "isAsync = true" in line:
            reading.append(rings)
        elif "copy_global_to_local" in line and rings:
            spare[rings[0]] -= 1  # The copies before the loop come first, and its own one last.
            if spare[rings[0]] < 0 and any(rings[0] in each for each in reading):
                raced.add(rings[0])
    return raced
