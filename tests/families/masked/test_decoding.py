import math

import pytest
import torch
import torch.nn.functional as F

from posthoc.families.masked.decoding import (
    MEAN_SHARE,
    decode,
    mask_counts,
    masked_cross_entropy,
    training_mask,
)
from posthoc.methods.editing import hide
from posthoc.seeding import Noise

CODES, LENGTH = 7, 20


def test_masks_follow_the_cosine_schedule_at_uniform_places():
    noise = Noise.of(range(20_000))
    mask = training_mask(noise, 64)
    assert torch.equal(mask.sum(1), mask_counts(noise, 64))
    assert mask.sum(1).min() == 1
    assert mask.float().mean(0).tolist() == pytest.approx([MEAN_SHARE] * 64, abs=0.015)
    # cos(pi r / 2) is above a half for two thirds of all r.
    assert (mask.sum(1) > 32).float().mean() == pytest.approx(2 / 3, abs=0.015)


def test_the_loss_is_torchs_over_masked_tokens():
    logits, tokens = torch.randn(5, LENGTH, CODES), torch.randint(CODES, (5, LENGTH))
    mask = training_mask(Noise.of(range(5)), LENGTH)
    expected = F.cross_entropy(logits.mT, tokens.masked_fill(~mask, -1), ignore_index=-1, label_smoothing=0.1)
    torch.testing.assert_close(masked_cross_entropy(logits, tokens, mask, 0.1).sum() / mask.sum(), expected)


def one_at_a_time(predict, tokens, steps, temperature, noise):
    tokens, at_first = tokens.tolist(), int((tokens == CODES).sum())
    for step in range(steps):
        logits, heat = predict(torch.tensor([tokens]), step)[0], temperature * (1 - (step + 1) / steps)
        for_token = noise.fork(step).gumbel("token", LENGTH, CODES)[0]
        for_confidence = noise.fork(step).gumbel("confidence", LENGTH)[0]
        confidence = {}
        for place in [place for place in range(LENGTH) if tokens[place] == CODES]:
            tokens[place] = int((logits[place] + heat * for_token[place]).argmax())
            confidence[place] = logits[place, tokens[place]] + heat * for_confidence[place]
        scheduled = math.floor(at_first * math.cos(math.pi / 2 * (step + 1) / steps))
        reopened = max(1, min(len(confidence) - 1, scheduled)) if step + 1 < steps else 0
        for place in sorted(confidence, key=confidence.get)[:reopened]:
            tokens[place] = CODES
    return tokens


@pytest.mark.parametrize("steps", [1, 5, 31])
def test_a_batch_decodes_as_each_sample_would_alone(steps):
    table, mixing = torch.randn(CODES + 1, CODES), torch.randn(LENGTH, LENGTH)

    def predict(tokens, step):
        return mixing @ table[tokens]

    start = torch.randint(CODES, (4, LENGTH))
    start[0], start[1, 5:12], start[2, 3] = CODES, CODES, CODES
    noise = Noise.of(range(4))
    expected = [one_at_a_time(predict, start[n], steps, 4.5, noise[n : n + 1]) for n in range(4)]
    assert decode(predict, start, CODES, steps, 4.5, noise).tolist() == expected


def test_ties_reopen_no_extra_places():
    still_open = []

    def predict(tokens, step):
        still_open.append(int((tokens == CODES).sum()))
        return torch.zeros(1, LENGTH, CODES)

    decode(predict, torch.full((1, LENGTH), CODES), CODES, 4, 0.0, Noise.of([0]))
    assert still_open == [20, 18, 14, 7]


def test_hiding_keeps_the_rest_and_forgets_what_was_masked():
    image, mask = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8), torch.zeros(1, 8, 8, dtype=torch.bool)
    mask[:, 2:] = True
    assert torch.equal(hide(image, mask), hide(image.masked_fill(mask, 9), mask))
    assert torch.equal(hide(image, mask)[..., :2, :], image[..., :2, :])
    assert (hide(torch.full_like(image, 77), mask) == 77).all()
