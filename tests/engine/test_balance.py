"""Unequal shares of the batch."""

import itertools
import random
import time
from dataclasses import dataclass, field

import pytest
import torch.distributed as dist

from raymega.config.schema import LayoutConfig
from raymega.data.batch import BatchSplitter
from raymega.engine.balance import STEPS, Balancer, apportion
from raymega.parallel.pipeline import choose_schedule
from raymega.tasks.task import Gpt
from tests.ranks import train_on_ranks
from tests.tiny import column, events, tiny_config

SETTINGS = {"train__steps": 16, "train__global_batch": 32, "run__eval_every": 14, "model__num_layers": 4}
INTERLEAVED = {"layout__pipeline": 2, "layout__interleave": 2, "layout__micro_batch": 4, "layout__zero": 3}


@dataclass(frozen=True)
class OneSlowRank(Gpt):
    """Each sample takes that rank 4 ms more in each block."""

    rank: int = field(compare=False)

    def head(self, arch, tp_group, kernels):
        from raymega.model.block import Block

        forward = Block.forward

        def slowly(block, x, *args, **kwargs):
            time.sleep(0.004 * len(x) / 24)
            return forward(block, x, *args, **kwargs)

        if dist.get_rank() == self.rank:
            Block.forward = slowly
        return super().head(arch, tp_group, kernels)


@pytest.fixture(scope="module")
def baseline(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("baseline")
    train_on_ranks(1, tiny_config(corpus, "gpt", run, **SETTINGS))
    return run


@pytest.mark.parametrize(
    ("size", "slow", "layout"),
    [
        (2, 1, {"layout__zero": 1, "layout__micro_batch": 1}),
        (2, 0, {"layout__zero": 3, "layout__micro_batch": 4, "layout__recompute": "full"}),
        pytest.param(4, 3, {"layout__zero": 0, "layout__tensor": 2, "layout__micro_batch": 2}, marks=pytest.mark.slow),
        pytest.param(4, 1, {"layout__pipeline": 2, "layout__micro_batch": 4}, marks=pytest.mark.slow),
        pytest.param(4, 2, INTERLEAVED, marks=pytest.mark.slow),
        pytest.param(4, 1, {"layout__zero": 2, "layout__shard_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_slow_replica_gets_less_and_the_losses_stay(corpus, baseline, tmp_path, size, slow, layout):
    config = tiny_config(corpus, "gpt", tmp_path, **SETTINGS, **layout)
    train_on_ranks(size, config, task=OneSlowRank(slow))
    (event,) = events(tmp_path, "shares")
    shares = event["shares"]
    assert shares[slow // config.layout.tensor % len(shares)] == min(shares) < 32 / len(shares)
    for key in ("loss", "grad_norm", "valid_loss", "tokens"):
        assert column(tmp_path, key) == pytest.approx(column(baseline, key), abs=1e-9, rel=0)


@pytest.mark.parametrize("settings", [{"cluster__balance": False}, {"model__attention_kernel": "fused"}])
def test_shares_stay_equal_on_request_and_where_dropout_follows_the_cut(corpus, tmp_path, settings):
    train_on_ranks(2, tiny_config(corpus, "gpt", tmp_path, **SETTINGS, **settings), task=OneSlowRank(1))
    assert events(tmp_path, "slow") and not events(tmp_path, "shares")


def test_any_shares_cut_each_sample_once_into_micro_batches_that_fit():
    rng = random.Random(0)
    for _ in range(300):
        shares = tuple(rng.randint(1, 9) for _ in range(rng.randint(2, 5)))
        batch, most, equal = range(40, 40 + rng.randint(1, 40)), rng.randint(1, 6), rng.random() < 0.5
        splitters = [BatchSplitter(replica, len(shares), most, shares, equal) for replica in range(len(shares))]
        cuts = [splitter.cut(batch) for splitter in splitters]
        assert [index for cut in cuts for part in cut for index in part] == list(batch)
        assert all(cut and max(map(len, cut)) <= most for cut in cuts)
        assert not equal or len(set(map(len, cuts))) == 1
        assert splitters[0].samples_run(batch) == [sum(max(1, len(part)) for part in cut) for cut in cuts]


def test_no_other_shares_finish_sooner():
    rng = random.Random(0)
    for _ in range(50):
        seconds = [rng.uniform(1, 4) for _ in range(3)]

        def finish(shares, seconds=seconds):
            return max(share * each for share, each in zip(shares, seconds, strict=True))

        every = [shares for shares in itertools.product(range(1, 11), repeat=3) if sum(shares) == 12]
        assert finish(apportion(12, seconds)) == min(map(finish, every))


def test_noise_and_a_short_stall_move_nothing_and_a_recovery_moves_back():
    rng = random.Random(0)
    even = BatchSplitter(0, 16, 8)
    balancer = Balancer(even, 1024, LayoutConfig())

    def observe(steps, slowness):
        timings = (
            [rng.uniform(0.95, 1.05) * (slowness if rank == 3 else 1) for rank in range(16)] for _ in range(steps)
        )
        return sum(map(balancer.observe, timings))

    assert observe(30 * STEPS, 1) + observe(STEPS - 3, 2) + observe(3, 1) == 0
    assert observe(10 * STEPS, 2) == 1
    assert balancer.splitter.shares[3] == pytest.approx(1024 / 31, abs=2)
    assert observe(10 * STEPS, 1) == 1
    assert balancer.splitter == even


@pytest.mark.parametrize("slowness", [1.2, 1.3, 1.5, 2])
def test_a_pipeline_keeps_its_schedule_and_one_that_is_not_full_its_shares(slowness):
    layout = LayoutConfig(pipeline=4, interleave=2)
    balancer = Balancer(BatchSplitter(0, 2, 4), 128, layout)
    assert [balancer.observe([1, slowness]) for _ in range(STEPS)][-1]
    assert choose_schedule(len(balancer.splitter.cut(range(128))), 4, 2) is choose_schedule(16, 4, 2)
    assert not Balancer(BatchSplitter(0, 2, 16), 128, layout).has_choice
