import pytest

from train.optim import BlockPlan, Schedule, Trainable
from train.settings import OptimizerSettings

BLOCKS = tuple((name,) for name in "abcdefgh")


def visits(plan, count):
    return "".join(plan.block_of(visit)[0] for visit in range(count))


def test_ordered_blocks_go_round():
    assert visits(BlockPlan(BLOCKS, 5, "ascending"), 10) == "abcdefghab"
    assert visits(BlockPlan(BLOCKS, 5, "descending"), 10) == "hgfedcbahg"


def test_a_random_order_visits_each_block_once_a_cycle_and_follows_the_seed():
    order = visits(BlockPlan(BLOCKS, 5, "random", seed=1), 16)
    assert sorted(order[:8]) == sorted(order[8:]) == list("abcdefgh")
    assert order[:8] != order[8:]
    assert (
        order
        == visits(BlockPlan(BLOCKS, 5, "random", seed=1), 16)
        != visits(BlockPlan(BLOCKS, 5, "random"), 16)
    )


@pytest.mark.parametrize(
    ("steps", "every", "size"), [(5000, 100, 1), (50, 5, 1), (9, 1, 1), (4, 1, 3), (2, 1, 8)]
)
def test_the_default_trains_every_block_however_short_the_run(steps, every, size):
    trainable = Trainable(layers=BLOCKS, after=("head",))
    plan = trainable.plan(OptimizerSettings(optimizer="badam"), 0, steps)
    assert (plan.switch_every, plan.layers_per_block) == (every, size)
    assert {name for step in range(steps) for name in plan.block_of(plan.locate(step)[0])} == {
        *trainable.names
    }


@pytest.mark.parametrize(
    ("shape", "decay"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_the_rate_warms_up_and_decays(shape, decay):
    schedule = Schedule(2.0, shape, warmup_steps=3, total_steps=7)
    assert [schedule.lr(index) / 2 for index in range(7)] == pytest.approx(
        [0.25, 0.5, 0.75, *decay], abs=1e-6
    )
