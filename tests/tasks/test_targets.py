"""`networks.NAME.target` is used, or refused."""

import pytest
from gan_runs import GAN
from tiny import DIGITS

ARGUMENTS = {
    "transformer": lambda runs: runs.class_arguments(),
    "tokenizer": lambda runs: runs.class_arguments(),
    "adapter": lambda runs: runs.style_arguments(),
    "autoencoder": lambda runs: ["digits-tokenizer"],
    "discriminator": lambda runs: ["digits-tokenizer"],
    "unet": lambda runs: DIGITS,
    "critic": lambda runs: GAN,
}


@pytest.mark.parametrize("network", ARGUMENTS)
def test_a_target_that_would_be_ignored_is_refused(cli, runs, network):
    arguments = ARGUMENTS[network](runs)
    outcome = cli("train", *arguments, f"networks.{network}.target=torch.nn.PReLU", "--check")
    outcome.refused(f"networks.{network}.target would not be used")
