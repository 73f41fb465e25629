import torch
from ranks import run_ranks

from posthoc import distributed


def check(ranks):
    rank = distributed.rank()
    assert distributed.world_size() == ranks
    assert distributed.gather(torch.full((2 * rank, 1), 7)).flatten().tolist() == [7] * 2 * (ranks - 1)
    assert distributed.gather(torch.arange(rank + 1)).tolist() == [0, 0, 1][: 2 * ranks - 1]
    assert distributed.mean(torch.tensor(float(rank))) == (ranks - 1) / 2
    assert len(set(distributed.gather_objects(distributed.agreed_seed()))) == 1

    shared, last_only, unused = parameters = [torch.zeros(3, requires_grad=True) for _ in range(3)]
    shared.grad = torch.full((3,), rank + 1.0)
    last_only.grad = torch.ones(3) if rank == ranks - 1 else None
    distributed.average_gradients(parameters, gain=4, bucket_bytes=8)
    assert (shared.grad[0], last_only.grad[0], unused.grad) == (2 * (ranks + 1), 4 / ranks, None)
    with distributed.timed("work"):
        distributed.print0("hello from", rank)


def test_on_one_process(capsys):
    check(1)
    assert capsys.readouterr().out.startswith("hello from 0\nwork: ")


def test_on_two_ranks():
    assert "hello from 0" in run_ranks(2, __file__)


if __name__ == "__main__":
    distributed.start("cpu")
    check(2)
    distributed.stop()
