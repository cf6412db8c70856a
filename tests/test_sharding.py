"""The index plan, with no processes."""

import random

from hypothesis import given
from hypothesis import strategies as st

from longdoc_fastai.distributed.equalize import deal_rows, plan_steps


@given(st.integers(0, 700), st.integers(1, 9), st.integers(1, 64), st.booleans(), st.randoms(use_true_random=True))
def test_every_item_once_in_equal_steps_of_equal_size(n, bs, world, drop_last, rng):
    order, global_bs = rng.sample(range(n), n), bs * world
    steps = plan_steps(order, global_bs, world, drop_last, [rng.paretovariate(1) for _ in range(n)])
    one_process = [order[i : i + global_bs] for i in range(0, n, global_bs)]
    assert [step.items for step in steps] == [b for b in one_process if len(b) == global_bs or not drop_last]
    for step in steps:
        size, loaded = step.deal.size, [step.items_of(rank) for rank in range(world)]
        assert size == -(-len(step.items) // world) <= bs and all(1 <= len(items) <= size for items in loaded)
        real = [items[: len(share)] for items, share in zip(loaded, step.deal.shares, strict=True)]
        assert sorted(item for items in real for item in items) == sorted(step.items)
        gathered = [item for items in real for item in items + [None] * (size - len(items))]
        assert [gathered[slot] for slot in step.deal.slots] == step.items


def test_balancing_evens_out_the_work():
    rng, balanced, blind = random.Random(0), 0, 0
    for _ in range(50):
        costs = [rng.lognormvariate(0, 1) for _ in range(32)]
        best = max(sum(costs) / 4, max(costs))
        balanced += max(sum(costs[row] for row in share) for share in deal_rows(costs, 4).shares) / best / 50
        blind += max(sum(costs[rank::4]) for rank in range(4)) / best / 50
    assert balanced < 1.1 and blind > 1.3
