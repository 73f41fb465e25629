"""The one guidance formula: a weighted sum of predictions whose weights sum to 1."""

from collections.abc import Callable

from torch import Tensor

Prediction = Callable[[], Tensor]


def guide(main: Prediction, *others: tuple[float, Prediction]) -> Tensor:
    """Each of `others` has its own weight, and `main` the rest. One of weight 0 is never computed.

    Guidance of weight w by a weaker prediction is `guide(main, (1 - w, weaker))`.
    """
    first = main()
    result = first
    for weight, predict in others:
        if weight:
            result = result + weight * (predict() - first)
    return result
