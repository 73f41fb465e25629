"""Ready configs. The first line of each describes it."""

from pathlib import Path


def recipe_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in Path(__file__).parent.glob("*.yaml")))


def recipe_summaries() -> dict[str, str]:
    return {
        name: path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in recipe_files().items()
    }
