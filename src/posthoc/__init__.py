"""Train once; choose the weights, the sampler and the guidance afterwards."""

import sys

# `python -m posthoc` puts the working folder first, where a stray file would stand in for any module.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "posthoc":
    sys.path[:] = sys.path if sys.flags.safe_path else sys.path[1:]

import lazy_loader

__version__ = "0.3.0.dev0"

# Names load on first use, so `posthoc --help` does without torch and `Averager` without the trainer.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
