"""A sweep's three results, which change together: the winner, `sweep.json` and `report.html`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from posthoc.errors import PosthocError
from posthoc.models.choice import SWEEP_FORMAT
from posthoc.models.run import is_run
from posthoc.report.gallery import Gallery
from posthoc.search.record import Record
from posthoc.storage.atomic import write_json, write_text
from posthoc.storage.replacing import replacing_together
from posthoc.storage.text import read_json
from posthoc.training.folder import RunFolder


def _is_ours(path: Path) -> bool:
    """The record vouches for what lies beside it."""
    return bool(read_json(RunFolder(path.parent).sweep)["format"] == SWEEP_FORMAT)


def check_results_folder(out: Path, swept: Path | None = None) -> None:
    """It may be the `swept` run, or lie in it, but not be another run."""
    if out.exists() and not out.is_dir():
        raise PosthocError(f"{out} is a file, and --out takes a folder.")
    is_own = swept and out.resolve().is_relative_to(swept.resolve())
    if not is_own and is_run(out):
        raise PosthocError(f"{out} holds another run. Choose another --out.")


def write_results(
    best: Path,
    write_best: Callable[[Path], object],
    record: Record,
    swept: Path,
    gallery: Gallery | None = None,
    metrics: Sequence[Record] = (),
) -> None:
    """Beside `best`. Whatever has these names and is not an earlier sweep's is set aside."""
    from posthoc.report.page import render_report  # matplotlib takes half a second to import

    page = render_report(swept.resolve().name, record, gallery, metrics)
    folder = RunFolder(best.parent)
    paths = [best, folder.report, folder.sweep]
    with replacing_together(paths, _is_ours, flag=None) as (winner, report, sweep):
        write_best(winner)
        write_text(report, page)
        write_json(sweep, record)
