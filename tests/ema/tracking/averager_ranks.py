"""Run on two ranks by test_averager.py: the same training whole, under DDP and compile, and under FSDP2."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from posthoc import Averager, PosthocError, distributed


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))


def train(model, folder):
    ema, optimizer = Averager(model, every=2), torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(25):
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update(4)
    with torch.no_grad():
        plain = model(torch.ones(1, 3))
        with ema.applied(0.10):
            averaged = model(torch.ones(1, 3))
        assert torch.equal(model(torch.ones(1, 3)), plain) and not torch.equal(averaged, plain)
    ema.save(folder)
    return ema, averaged


distributed.start("cpu", timeout=120)
out = Path(sys.argv[1])
whole, expected = train(build(), out / "whole")
wrapped = nn.parallel.DistributedDataParallel(torch.compile(build(), backend="eager"))
torch.testing.assert_close(train(wrapped, out / "wrapped")[1], expected)
sharded = build()
fully_shard(sharded[0])
ema, averaged = train(fully_shard(sharded), out / "sharded")
torch.testing.assert_close(averaged, expected)
for name, source in {"resumed": ema, "resharded": whole}.items():
    resumed = Averager(sharded, every=2)
    resumed.load_state_dict(source.state_dict())
    resumed.save(out / name)
rank0_state = distributed.gather_objects(ema.state_dict())[0]
with pytest.raises(PosthocError, match="another rank's part"):
    distributed.together(lambda: Averager(sharded, every=2).load_state_dict(rank0_state))
for original in (False, True):
    flattened = FullyShardedDataParallel(build(), device_id=torch.device("cpu"), use_orig_params=original)
    with pytest.raises(PosthocError, match="FSDP1"):
        Averager(flattened.module)
distributed.stop()
