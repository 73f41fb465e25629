"""The fit, on data whose denoiser has a closed form."""

import json

import numpy as np
import pytest
import scipy.fft
import torch

from posthoc.errors import PosthocError
from posthoc.methods.fitting.fit import PlannedStep, fit
from posthoc.methods.fitting.levels import guidance_patterns, search_fit
from posthoc.methods.fitting.polish import MOST_LOSS, polish
from posthoc.methods.fitting.steps import Spectrum, sample
from posthoc.methods.fitting.stored import Fitted
from posthoc.methods.fitting.teacher import Teacher
from posthoc.methods.fitting.tone import band_powers, gains_toward, toned
from posthoc.methods.solvers import SolverConfig, solve


def mixture(shape, seed=0, spread=0.3):
    """The exact denoiser of Gaussians around four smooth pictures."""
    centres = torch.randn(4, *shape, generator=torch.Generator().manual_seed(seed)).cumsum(-1).flatten(1) / 4

    def denoise(x, sigma):
        variance, flat = sigma**2 + spread**2, x.flatten(1)
        nearest = (-(flat[:, None] - centres).square().sum(2) / (2 * variance)).softmax(1) @ centres
        return (nearest + (flat - nearest) * spread**2 / variance).reshape(x.shape)

    return denoise


def taught(denoise, shape, count=64, seed=1):
    noise, visited = torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed)), []

    def recorded(x, sigma):
        visited.append((sigma, x))
        return denoise(x, sigma)

    return Teacher.of(noise, visited, solve(recorded, noise, SolverConfig(steps=48)))


def alone(denoise):
    return lambda x, sigma, guided: (denoise(x, sigma), None)


def test_the_spectrum_is_the_orthonormal_dct():
    x = torch.randn(2, 1, 3, 4, 5)
    expected = scipy.fft.dctn(x.double().numpy(), axes=(2, 3, 4), norm="ortho") / np.sqrt(60)
    np.testing.assert_allclose(Spectrum([[1.0]], [], x).of(x), expected, atol=1e-6)


def test_one_call_solves_gaussian_data_exactly():
    def denoise(x, sigma):
        return 0.4 + (x - 0.4) * 0.25 / (0.25 + sigma**2)

    fitted = fit(alone(denoise), taught(denoise, (3, 6, 6)), (PlannedStep(1.0),)).fitted
    noise = torch.randn(8, 3, 6, 6)
    exact = 0.4 + (80 * noise - 0.4) * 0.5 / (80**2 + 0.25) ** 0.5
    torch.testing.assert_close(sample(fitted.model_dump(), alone(denoise), noise), exact, atol=0.02, rtol=0)


@pytest.mark.parametrize("shape", [(3, 4, 6), (2, 3, 4, 4), (12,)])
def test_a_stored_fit_beats_a_solver_on_fresh_noise_within_its_budget(shape):
    denoise, calls = mixture(shape), []

    def counted(x, sigma, guided):
        calls.append(sigma)
        return denoise(x, sigma), None

    best = search_fit(counted, taught(denoise, shape), 4, trials=8)[0]
    assert best.fitted.calls == 4 and len(calls) <= 9 * 4
    stored, fresh = json.loads(best.fitted.model_dump_json()), taught(denoise, shape, seed=2)
    solver = solve(denoise, fresh.noise, SolverConfig(solver="dpm++", steps=4, sigma_min=0.1))
    assert fresh.distance(sample(stored, alone(denoise), fresh.noise)) < 0.7 * fresh.distance(solver)


def test_the_guide_is_used_where_the_teacher_had_it():
    shape = (2, 4, 4)
    main, weaker = mixture(shape), mixture(shape, seed=5, spread=1.0)
    teacher = taught(lambda x, sigma: 2 * main(x, sigma) - weaker(x, sigma), shape)

    def predict(x, sigma, guided):
        return main(x, sigma), weaker(x, sigma) if guided else None

    guided, plain = (search_fit(predict, teacher, 6, guided, trials=10)[0] for guided in (True, False))
    assert guided.fitted.calls == 6 and any(guided.fitted.guided) and guided.score < plain.score
    assert all(len(one) + sum(one) == calls for calls in range(1, 40) for one in guidance_patterns(calls))


def test_sampling_repeats_the_fit_in_16_bits_at_any_size_and_as_an_exported_program():
    denoise, plan = mixture((3, 8, 8)), (PlannedStep(5.0), PlannedStep(0.5))
    teacher = taught(denoise, (3, 8, 8))
    made = fit(
        alone(denoise), teacher, plan, fit(alone(denoise), teacher, (PlannedStep(5.0), PlannedStep(2.0)))
    )
    values = made.fitted.model_dump()
    assert made.fitted == fit(alone(denoise), teacher, plan).fitted
    torch.testing.assert_close(sample(values, alone(denoise), teacher.noise), made.final)

    class Program(torch.nn.Module):
        def forward(self, noise):
            return sample(values, lambda x, sigma, guided: (x.tanh(), None), noise)

    noise = torch.randn(5, 3, 4, 12)
    with torch.autocast("cpu", torch.bfloat16):
        in_16_bits = Program()(noise)
    assert torch.equal(in_16_bits, Program()(noise))
    program = torch.export.export(Program(), (noise[:2],), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.testing.assert_close(program.module()(noise), Program()(noise))
    with pytest.raises(PosthocError, match="damaged"):
        Fitted.parse(values | {"guided": [True, False]})


def test_polishing_closes_a_judges_gap_without_a_call_and_within_its_allowance():
    shape = (3, 8, 8)
    denoise = mixture(shape)
    teacher = taught(denoise, shape)
    made = fit(alone(denoise), teacher, (PlannedStep(3.0),))

    def grain(final):
        return torch.stack([final.diff(dim=axis).abs().mean((1, 2, 3)) for axis in (2, 3)], 1)

    wanted = 0.98 * grain(teacher.final).mean(0)
    polished = polish(made, teacher, grain, wanted)
    before, after = (
        sample(one.fitted.model_dump(), alone(denoise), teacher.noise) for one in (made, polished)
    )
    assert (grain(after).mean(0) - wanted).norm() < (grain(before).mean(0) - wanted).norm() / 2
    assert teacher.distance(polished.final) <= 1.001 * MOST_LOSS * teacher.distance(made.final)


def test_a_toned_fit_has_the_real_pictures_power_in_fine_bands_and_its_own_in_coarse_ones():
    def denoise(x, sigma):
        return x * 0.04 / (0.04 + sigma**2)  # White data of deviation 0.2.

    teacher = taught(denoise, (3, 16, 16))
    made = fit(alone(denoise), teacher, (PlannedStep(0.5),))
    seeded = torch.Generator().manual_seed(5)
    real, noise = torch.randn(2, 64, 3, 16, 16, generator=seeded)
    gains = gains_toward(teacher, made.final, band_powers(teacher, 0.1 * real))
    drawn = sample(toned(made.fitted, gains).model_dump(), alone(denoise), noise)
    deviations = scipy.fft.dctn(drawn.double().numpy(), axes=(2, 3), norm="ortho").std((0, 1))
    assert deviations[4:, 4:].mean() == pytest.approx(0.1, rel=0.05)
    assert deviations[:2, :2].mean() == pytest.approx(0.2, rel=0.1)
