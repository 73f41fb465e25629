"""Which of a data set's files belong to the split that is asked for."""

import re
from collections.abc import Iterable, Sequence

from posthoc.errors import PosthocError, suggestion, warn

SPLITS = ("train", "training", "test", "testing", "val", "valid", "validation")
UNSEEN = "unseen"
"""As `data.split`: what training never saw, which is the validation split, or else the test split."""
OTHER_SPLIT = "of another split; data.split chooses one"

_ROLES = {
    "val": "val(id|idation)?|dev|eval|h[eo]ld[-_ ]?out",
    "test": "test(ing)?|t10k",
    "train": "train(ing)?",
}
_ENDING = r"[-_ ]?(\d+|set|data|images?|split)?"


def choose_split(
    names: Sequence[str], splits: Sequence[str | None], asked: str | None, origin: object
) -> list[str]:
    """The `names` whose entry in `splits` is the one asked for, or else in the training split, if any."""
    known = {split for split in splits if split}
    if asked and asked.lower() not in known:
        raise PosthocError(f"{origin} has no split '{asked}'.{suggestion(asked, known)}")
    wanted = {asked.lower()} if asked else known & {"train", "training"}
    return [name for name, split in zip(names, splits, strict=True) if not wanted or split in wanted]


def _role(words: Iterable[str]) -> str | None:
    """Of the first word that names a split."""
    for word in words:
        for role, pattern in _ROLES.items():
            if re.fullmatch(f"({pattern}){_ENDING}", word, re.IGNORECASE):
                return role
    return None


def unseen(names: Sequence[str], origin: object = "the data", *, by_folder: bool = False) -> list[str]:
    """Those of these relative paths that training did not see: all of them, unless they are in splits.

    A split is told by a folder or, unless `by_folder`, by a word of a file's name, as in `val-00001.tar`.
    """
    roles, of_folders = [], dict[str, str | None]()
    for name in names:
        folder, _, base = name.rpartition("/")
        if folder not in of_folders:
            of_folders[folder] = _role(folder.split("/"))
        roles.append(of_folders[folder] or (None if by_folder else _role(re.split(r"[._ -]", base))))
    # Among others that are no splits, a lone `train` or `valid` is the name of a class.
    is_split = "train" in roles or None not in roles
    for role in ("val", "test"):
        if is_split and role in roles:
            return [name for name, own in zip(names, roles, strict=True) if own == role]
    if set(roles) == {"train"}:
        warn(f"{origin} has only a training split. Scores on it mean little if the model was trained on it.")
    return list(names)
