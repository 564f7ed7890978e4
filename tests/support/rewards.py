"""Reward functions, for `--reward` and for TRL alike; and prompts for them."""

import json
import os
import signal
from pathlib import Path


def named(*functions):
    return [f"{__file__}:{name}" for name in functions]


def write_prompts(path, count, start=0, **columns):
    """They are long enough to be shared."""
    rows = [
        {"prompt": f"Number {n} of these prompts asks: {'1+' * (n % 3)}{n}=", "number": n, **columns}
        for n in range(start, start + count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def digits(completions, trainer_state, log_metric, log_extra):
    log_metric("steps_left", trainer_state.max_steps - trainer_state.global_step)
    log_extra("characters", [len(text) for text in completions])
    return [sum(each in "0123456789" for each in text) / max(len(text), 1) for text in completions]


def token_sum(completion_ids):
    return list(map(sum, completion_ids))


async def uneven(completion_ids, number, **_):
    """None for some completions, and for all of prompt 1."""
    return [
        None if n == 1 or ids[0] % 5 == 0 else sum(ids) % 7
        for ids, n in zip(completion_ids, number, strict=True)
    ]


def by_length(completions, completion_ids, number, **_):
    """The same for all of prompt 1, and None for all that `uneven` gives None."""
    pairs = zip(completions, completion_ids, number, strict=True)
    return [0.1 if n == 1 else None if ids[0] % 5 == 0 else len(text) / 4 for text, ids, n in pairs]


def recorded(prompts, completion_ids, trainer_state, notes, **_):
    """No reward. It writes the completions down, in the folder that the column `notes` names."""
    path = Path(notes[0]) / f"{trainer_state.global_step}-{os.getpid()}.json"
    path.write_text(json.dumps(list(zip(prompts, completion_ids, strict=True))))
    return [None] * len(prompts)


def constant(prompts, **_):
    return [0.3] * len(prompts)


def faulty(number, notes, trainer_state, **_):
    """None, but for what the file `fault` asks for: [the steps taken, a prompt's number, what to do]."""
    path = Path(notes[0]) / "fault"
    step, culprit, kind = json.loads(path.read_text()) if path.exists() else (None, None, None)
    if trainer_state.global_step == step and culprit in number:
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return [{"nan": float("nan")}[kind] if n == culprit else 0 for n in number]
    return [None] * len(number)
