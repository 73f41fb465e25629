"""The validation figures that trainers store with their checkpoints."""

import math
import re
from typing import Any

from posthoc.ema.checkpoint import Figure
from posthoc.weights.contents import stored_number

LOWER_IS_BETTER = "loss|error|err|ppl|perplexity|nll|bpb|bpd|fid|fvd|kid|lpips|wer|cer|rmse|mse|mae"
HIGHER_IS_BETTER = "accuracy|acc|top1|top5|f1|auroc|auc|map|miou|iou|dice|bleu|psnr|ssim|reward|fitness"


def direction(name: str) -> bool | None:
    """Whether a metric of this name is better when higher. `top1_error` and `dice_loss` are not."""
    for words, maximize in ((LOWER_IS_BETTER, False), (HIGHER_IS_BETTER, True)):
        if re.search(rf"(?:(?<![a-z])|val|valid|test)(?:{words})(?![a-z])", name.lower()):
            return maximize
    return None


def figure(name: object, stored: Any, maximize: bool | None = None) -> Figure | None:
    """The figure for a stored value, if that is a finite number."""
    value = stored_number(stored)
    if value is None or not math.isfinite(value):
        return None
    return Figure(str(name), float(value), direction(str(name)) if maximize is None else maximize)
