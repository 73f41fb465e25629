import copy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from safetensors.torch import load_file
from snapshotfiles import drift, power_average, running_average, small_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from posthoc import Averager, PosthocError, PosthocWarning, reconstruct
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.snapshots import snapshot_time


def scalar(value, dtype=torch.float32):
    return nn.ParameterDict({"w": torch.tensor([value], dtype=dtype)})


def averages(ema, index=0):
    return ema.capture().averages[index][1]


def test_a_bfloat16_model_is_averaged_in_float32_and_a_young_average_warns():
    model = scalar(1.0, torch.bfloat16)
    ema = Averager(model, stds=(), decays=[0.9999])
    model.w.data.fill_(2)
    for _ in range(1000):
        ema.update(8)
    with pytest.warns(PosthocWarning, match="90.5% the initial weights"):
        assert averages(ema)["w"].item() == pytest.approx(1.0952, abs=1e-4)


def test_an_average_that_was_never_updated_warns():
    with pytest.warns(PosthocWarning, match="never updated: it is 100%"), Averager(scalar(1.0)).applied(0.05):
        pass


@pytest.mark.parametrize(("every", "expected"), [(1, 0.947), (10, 0.948), (100, 0.957)])
def test_updating_less_often_keeps_the_profile(every, expected):
    model = scalar(0.0)
    ema = Averager(model, [0.05], every=every)
    for step in range(1, 5001):
        model.w.data.fill_(step / 5000)
        ema.update(1)
    assert averages(ema)["w"].item() == pytest.approx(expected, abs=6e-4)


def test_one_batch_of_8_equals_four_of_2():
    model = small_model()
    whole, parts = (Averager(model, half_lives=[20]) for _ in range(2))
    for _ in range(20):
        drift(model)
        whole.update(8)
        for _ in range(4):
            parts.update(2)
    assert whole.samples == parts.samples == 160
    for index in range(3):
        torch.testing.assert_close(averages(whole, index), averages(parts, index))


def test_profiles_follow_their_recurrences_in_float64():
    model, history = nn.Linear(5, 5), []
    ema = Averager(model, [0.1], half_lives=[40], warmup=0.09)
    for _ in range(400):
        drift(model)
        ema.update(4)
        history.append({name: weight.double() for name, weight in model.state_dict().items()})
    classic = running_average(history, lambda step: 0.5 ** (4 / min(40, 0.09 * 4 * step)))
    for index, truth in enumerate([power_average(history, 0.1), classic]):
        torch.testing.assert_close(averages(ema, index), truth, check_dtype=False, atol=2e-6, rtol=0)


def test_a_blend_of_1e_minus_7_still_tracks_float64():
    model = nn.ParameterDict({"w": torch.rand(500) + 1})
    ema = Averager(model, [0.05])
    ema.update(180_000_000)
    start = model.w.detach().double()
    truth, naive = start.clone(), model.w.detach().clone()
    for now in range(180_000_001, 180_006_001):
        model.w.data = start.float() + 0.3 + 0.3 * torch.randn(500)
        ema.update(1)
        blend = 1 - (1 - 1 / now) ** 17.9721986
        truth.lerp_(model.w.data.double(), blend)
        naive.lerp_(model.w.data, blend)
    moved = (truth - start).norm()
    assert (naive - truth).norm() / moved > 0.04
    assert (averages(ema)["w"] - truth).norm() / moved < 0.001


def test_only_the_adapter_of_a_frozen_base_is_stored(tmp_path):
    model = nn.ModuleDict({"base": small_model().requires_grad_(False), "adapter": nn.Linear(2, 2)})
    base = copy.deepcopy(model.base.state_dict())
    ema = Averager(model)
    drift(model)
    ema.update(1)
    with ema.applied(0.05):
        torch.testing.assert_close(model.base.state_dict(), base, atol=0, rtol=0)
    assert set(load_file(ema.save(tmp_path)[0])) == {"adapter.weight", "adapter.bias"}


@pytest.mark.parametrize("policy", ["copy", "average"])
def test_buffers_follow_the_policy_and_survive_float16(tmp_path, policy):
    model, history = small_model(), []
    model[0].bias.data.fill_(2e5)
    ema = Averager(model, buffers=policy)
    for step in range(1, 41):
        model[1].running_var.fill_(1e5 + step)
        model[1].num_batches_tracked.fill_(69_961 + step)
        history.append({"variance": torch.tensor(1e5 + step).double()})
        ema.update(1)
        if step % 4 == 0:
            ema.save(tmp_path, dtype=torch.float16)
    state = reconstruct(tmp_path, 0.075)
    expected = history[-1] if policy == "copy" else power_average(history, 0.075)
    assert state["1.running_var"][0].item() == pytest.approx(expected["variance"].item(), abs=0.1)
    assert state["1.num_batches_tracked"].dtype == torch.int64
    assert state["1.num_batches_tracked"].item() == 70_001
    assert state["0.bias"].eq(2e5).all()
    model.load_state_dict(state)


def test_tied_weights_are_stored_once_and_come_back_under_both_names(tmp_path):
    model = nn.ModuleDict({"module": nn.Embedding(4, 3), "head": nn.Linear(3, 4, bias=False)})
    model.head.weight = model.module.weight
    ema = Averager(model)
    ema.update(1)
    assert list(load_file(ema.save(tmp_path)[0])) == ["module.weight"]
    torch.testing.assert_close(reconstruct(tmp_path, 0.05), dict(model.state_dict()))


def test_applied_restores_weights_and_buffers_after_an_error():
    model = small_model()
    ema = Averager(model, device="cpu")
    for _ in range(30):
        drift(model)
        ema.update(1)
    before, expected = copy.deepcopy(model.state_dict()), averages(ema, 1)
    with pytest.raises(KeyError), ema.applied(0.10):
        torch.testing.assert_close(dict(model.state_dict()), expected, atol=0, rtol=0)
        model(torch.randn(4, 24))
        raise KeyError
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(PosthocError, match=r"std=0.05, std=0.1"), ema.applied(0.07):
        pass


def test_resuming_between_strided_updates_is_bit_exact_whatever_was_saved(tmp_path):
    model = small_model()
    straight, resumed = (Averager(model, decays=[0.7], every=4) for _ in range(2))
    for step in range(1, 24):
        drift(model)
        straight.update(step)
        resumed.update(step)
        if step == 10:
            resumed.save(tmp_path)
            torch.save(resumed.state_dict(), tmp_path / "state.pt")
            resumed = Averager(model, decays=[0.7], every=4)
            resumed.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for index in range(3):
        torch.testing.assert_close(averages(resumed, index), averages(straight, index), atol=0, rtol=0)


def test_a_checkpoint_late_in_a_long_run_changes_no_bit():
    model = small_model()
    straight, resumed = Averager(model), Averager(model)
    for step in range(60):
        drift(model, 1)
        for ema in (straight, resumed):
            ema.update(1 if step else 400_000)
        if step % 7 == 3:
            state, resumed = resumed.state_dict(), Averager(model)
            assert all(state["recent_shares"].values())
            resumed.load_state_dict(state)
    torch.testing.assert_close(
        resumed.state_dict()["averages"], straight.state_dict()["averages"], atol=0, rtol=0
    )


def test_a_state_that_does_not_fit_is_refused():
    state = Averager(nn.Linear(2, 2)).state_dict()
    for ema, phrase in [
        (Averager(nn.Linear(2, 2), [0.05]), r"tracks std=0.05, std=0.1 "),
        (Averager(nn.Linear(3, 2)), r"'weight' has the shape \(2, 2\)"),
        (Averager(nn.Linear(2, 2, bias=False)), "only the saved state has 'bias'"),
    ]:
        with pytest.raises(PosthocError, match=phrase):
            ema.load_state_dict(state)


def test_going_back_in_time_sets_snapshots_aside_and_another_run_is_refused(tmp_path):
    model = small_model()
    ema = Averager(model, [0.05])
    state = copy.deepcopy(ema.state_dict())
    for _ in range(3):
        ema.update(10)
        ema.save(tmp_path)
    ema.load_state_dict(state)
    ema.update(15)
    with pytest.warns(PosthocWarning, match="2 snapshots"):
        ema.save(tmp_path)
    with warnings.catch_warnings(action="error"):
        ema.save(tmp_path)
    assert sorted(map(snapshot_time, tmp_path.glob("*.safetensors"))) == [10, 15]
    assert len(list(tmp_path.glob("set-aside/000/*"))) == 2
    other = Averager(small_model())
    other.update(99)
    with pytest.raises(PosthocError, match="another run"):
        other.save(tmp_path)


def fine_tune(folder, times, seed, state=None):
    """Only the last row of one base learns. Saves at `times`, and returns the state after each step."""
    torch.manual_seed(0)
    model, states = nn.Embedding(40, 8), {}
    ema = Averager(model, [0.05])
    states[0] = copy.deepcopy(ema.state_dict())
    if state:
        ema.load_state_dict(state)
    torch.manual_seed(seed)
    while ema.samples < max(times):
        model.weight.data[-1] += torch.randn(8)
        ema.update(5)
        states[ema.samples] = copy.deepcopy(ema.state_dict())
        if ema.samples in times:
            ema.save(folder)
    return states


@pytest.mark.parametrize("times", [(40, 80), (10, 20, 30), (5,)])
def test_two_fine_tunes_of_one_base_are_never_mixed(tmp_path, times):
    fine_tune(tmp_path / "a", (10, 20, 30), seed=1)
    before = sorted((tmp_path / "a").iterdir())
    with pytest.raises(PosthocError, match="another run"):
        fine_tune(tmp_path / "a", times, seed=2)
    assert sorted((tmp_path / "a").iterdir()) == before
    fine_tune(tmp_path / "b", (35,), seed=2)
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.raises(PosthocError, match="runs"):
        reconstruct(tmp_path / "a", 0.05)


@pytest.mark.filterwarnings("ignore:.*were moved")
@pytest.mark.parametrize(
    ("resumed_at", "kept"), [(0, []), (5, []), (10, [10]), (15, [10]), (30, [10, 20, 30])]
)
def test_a_resumed_run_keeps_its_past_and_no_snapshot_of_an_abandoned_attempt(tmp_path, resumed_at, kept):
    states = fine_tune(tmp_path, (10, 20, 30), seed=1)
    fine_tune(tmp_path, (40, 80), seed=2, state=states[resumed_at])
    assert SnapshotSet.open(tmp_path).times == [*kept, 40, 80]
    assert len(list(tmp_path.glob("set-aside/000/*"))) == 3 - len(kept)


def test_a_seeded_run_that_is_repeated_writes_the_same_files(tmp_path):
    fine_tune(tmp_path, (10, 20), seed=1)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    with pytest.warns(PosthocWarning, match="2 snapshots"):
        fine_tune(tmp_path, (10, 20), seed=1)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")} == before


def test_by_default_batch_statistics_are_averaged_unless_the_run_began_by_copying_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model.register_buffer("constant", torch.zeros(1))
    default, copying, history = Averager(model, [0.2]), Averager(model, [0.2], buffers="copy"), []
    for _ in range(30):
        model(torch.randn(8, 2))
        model.constant += 1
        history.append({name: tensor.double() for name, tensor in model[1].state_dict().items()})
        default.update(1)
        copying.update(1)
    for source, truth in ((default, power_average(history, 0.2)), (copying, history[-1])):
        resumed = Averager(model, [0.2])
        resumed.load_state_dict(source.state_dict())
        assert averages(resumed)["constant"] == 30
        for name in ("running_mean", "running_var"):
            torch.testing.assert_close(averages(resumed)[f"1.{name}"], truth[name].float())


def test_parameters_that_deepspeed_has_split_are_refused():
    model = nn.Linear(2, 2)
    made_before = Averager(model)
    model.weight.ds_id, model.weight.data = 0, torch.empty(0)
    for action in (lambda: Averager(model), lambda: made_before.update(1), made_before.capture):
        with pytest.raises(PosthocError, match=r"'weight' is split by DeepSpeed.*stage 2"):
            action()


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"buffers": "skip"}, {"stds": [0.1, 0.1]}, {"decays": [1]}, {"half_lives": [0]}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(PosthocError):
        Averager(nn.Linear(1, 1), **options)


def test_an_update_is_one_fused_kernel_and_never_reads_a_value():
    class Recorded(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            return function(*args, **(kwargs or {}))

    calls, ema = [], Averager(small_model())
    with Recorded():
        ema.update(1)
    assert calls == ["_foreach_lerp_.ScalarList"]


def test_wrappers_and_shards_on_two_ranks(tmp_path):
    run_ranks(2, Path(__file__).with_name("averager_ranks.py"), tmp_path)
    whole = reconstruct(tmp_path / "whole", 0.05)
    assert whole["0.weight"].shape == (5, 3)
    for name in ("wrapped", "sharded", "resumed", "resharded"):
        torch.testing.assert_close(reconstruct(tmp_path / name, 0.05), whole)


def test_importing_the_averager_loads_nothing_of_the_trainer():
    script = (
        "import sys, posthoc.cli.reconstruct, posthoc.ema.reconstruction; assert 'torch' not in sys.modules;"
        "from posthoc import Averager; print(*sys.modules)"
    )
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "posthoc.ema.tracking.averager" in modules
    for name in ("posthoc.training", "posthoc.tasks", "posthoc.config", "posthoc.data", "pydantic"):
        assert name not in modules
