import pytest


@pytest.fixture(scope="session")
def tiny():
    """Overrides that make the digits recipe train, sample and sweep in moments."""
    return [
        *("model.channels=8", "model.multipliers=[1]", "model.blocks=1", "model.attention=[]"),
        *(
            "train.samples=1536",
            "train.batch=32",
            "schedule.warmup=128",
            "snapshot.every=192",
            "preview.every=0",
        ),
        *("loss.label_dropout=0.1", "data.holdout=50", "sample.steps=2", "sweep.enabled=false"),
        *("sweep.stds=[0.025,0.05,0.1,0.2]", "sweep.times=[0.5,1]", "sweep.autoguidance=true"),
        *("sweep.budget=300", "sweep.final_images=41", "sweep.screen_images=20", "sweep.pictures=3"),
        "sweep.reference_images=300",
    ]


@pytest.fixture(scope="session")
def trained(runs, tiny):
    return runs.trained("digits", *tiny)


@pytest.fixture
def run(runs, tiny, tmp_path):
    return runs.copy(tmp_path / "run", "digits", *tiny)
