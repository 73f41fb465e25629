"""What the `runs` fixture gives: tiny trained runs and their inputs, each made once for all workers."""

import hashlib
import shutil

import torch
from filelock import FileLock
from token_runs import LOOP, TOKENIZER, save_bert, save_references

from posthoc.launch import Launch


def stamp(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return "\n".join(f"{path} {path.stat().st_mtime_ns}" for path in files)


class Runs:
    """Tests must leave these folders as they are. One that sweeps, resumes or edits a run takes a `copy`."""

    def __init__(self, folder):
        self.folder, self._trained = folder, {}

    def made(self, name, make):
        """The folder that `make(folder)` writes when a test first asks for `name`."""
        folder, finished = self.folder / name, self.folder / f"{name}.made"
        # The caller's random numbers must not depend on whether it came first.
        with FileLock(self.folder / f"{name}.lock"), torch.random.fork_rng(devices=[]):
            if not finished.exists():
                shutil.rmtree(folder, ignore_errors=True)
                torch.manual_seed(0)
                make(folder)
                finished.write_text(stamp(folder))
        return folder

    def trained(self, recipe, *overrides):
        """A finished run, not yet swept. The arguments are those of `posthoc train`."""
        arguments = recipe, overrides = str(recipe), tuple(map(str, overrides))
        if arguments not in self._trained:
            launch = Launch.read(recipe, overrides)
            settings = repr([launch.config.to_yaml(), sorted(launch.chosen)])
            name = f"run-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"
            self._trained[arguments] = self.made(name, launch.train)
        return self._trained[arguments]

    def copy(self, to, *arguments):
        """The run that `trained` gives, as the test's own."""
        return shutil.copytree(self.trained(*arguments), to, dirs_exist_ok=True)

    def changed(self):
        """The folders that are no longer as they were made."""
        found = []
        for finished in self.folder.glob("*.made"):
            with FileLock(finished.with_suffix(".lock")):
                if finished.read_text() != stamp(folder := finished.with_suffix("")):
                    found.append(folder)
        return found

    # Token models build on each other.

    def tokenizer(self):
        return self.trained(*TOKENIZER)

    def bert(self):
        return self.made("bert", save_bert)

    def references(self):
        return self.made("references", save_references)

    def class_arguments(self):
        sizes = ["model.width=16", "model.depth=2", "sample.steps=3"]
        return ["digits-masked", *LOOP, *sizes, f"model.tokenizer={self.tokenizer()}"]

    def text_arguments(self):
        text = ["data.captions=a {class}", f"model.text_encoder={self.bert()}", "model.text_length=6"]
        return [*self.class_arguments(), *text]

    def style_arguments(self):
        model = [f"model.base={self.by_text()}", "model.phrase=in negative", "model.rank=4"]
        return ["style", *LOOP, *model, f"data.path={self.references()}", "optimizer.lr=0.1"]

    def by_class(self):
        return self.trained(*self.class_arguments())

    def by_text(self):
        return self.trained(*self.text_arguments())

    def style(self):
        return self.trained(*self.style_arguments())
