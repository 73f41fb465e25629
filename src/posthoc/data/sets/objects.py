"""Objects as sheets of six views. Each sample turns its object so that a random view is the front."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from posthoc.data import sheets
from posthoc.data.config import Composite, SetConfig, Transform
from posthoc.data.files.decoding import Preparation, decode
from posthoc.data.files.stores import Unusable
from posthoc.data.readers.listing import Listing
from posthoc.data.sets.augmented import backgrounds, on_background, transformed
from posthoc.data.sets.images import Listed
from posthoc.data.types import Batch, DataSpec, ObjectSpec
from posthoc.errors import PosthocError, warn
from posthoc.seeding import Noise

_COUNT = len(sheets.VIEWS)
_MEASURED = 16
"""Objects whose maps tell which way the coordinates run."""


def _check(options: SetConfig, origin: str) -> None:
    if options.flip:
        raise PosthocError(f"{origin} holds objects, whose views cannot be flipped. Set data.flip=false.")
    if options.source:
        raise PosthocError(f"{origin} holds objects, which bring their own sources. Set data.source=null.")
    steps = options.transforms
    if any(step.blob for step in steps) or any(step.composite for step in steps[:-1]):
        raise PosthocError(
            f"{origin} holds objects, which need their silhouettes. In data.transforms, leave out blob and "
            "put composite last."
        )


def _on_targets(step: Transform) -> bool:
    return not (step.contour and step.contour.reference_only)


class Objects(Listed):
    """The `image` is a sheet of views and the `source` the front one, or a sheet of maps and that of views.

    A sheet of views has its colours on the background, and the silhouettes as a fourth channel.
    """

    varies = True

    def __init__(
        self,
        listing: Listing,
        usable: np.ndarray,
        hashes: np.ndarray,
        options: SetConfig,
        size: int,
        memory: int,
    ) -> None:
        _check(options, listing.origin)
        self.preparation = Preparation(4, size, size, options.fit)
        self.references = options.references or tuple(range(_COUNT))
        self.steps = [step for step in options.transforms if not step.composite]
        last = options.transforms[-1].composite if options.transforms else None
        self.composite = last or Composite(color=options.background)
        plain = self.composite.color if isinstance(self.composite.color, tuple) else options.background
        self.kind = ObjectSpec(target=options.objects or "views", background=plain)
        steps = [step.model_dump(exclude_none=True) for step in options.transforms]
        settings = (self.preparation.settings(), self.references, steps, self.kind.model_dump())
        super().__init__(listing, usable, hashes, *settings)

        self.has_maps = self.kind.target == "maps"
        height, width = sheets.ROWS * size, sheets.COLUMNS * size
        channels, source = (3, (4, height, width)) if self.has_maps else (4, (3, size, size))
        self.spec = DataSpec(channels=channels, height=height, width=width, source=source, objects=self.kind)
        self._room = memory // ((1 + self.has_maps) * 4 * height * width)
        self._kept: dict[int, Tensor] = {}
        self.axes = self._axes() if self.has_maps and any(self.references) else sheets.CRM_AXES

    def _axes(self) -> Tensor:
        maps = torch.stack([self._tiles(index)[:, 1] for index in range(min(len(self), _MEASURED))])
        axes = sheets.measured_axes(maps)
        if axes is None:
            warn(
                f"the colours of the maps in {self.listing.origin} do not follow the views' axes, so they "
                "may be rotated wrongly for another reference. data.references=[0] rotates nothing."
            )
        return sheets.CRM_AXES if axes is None else axes

    def _decode(self, file: str) -> Image.Image:
        assert self.listing.store
        # At its whole size, so that a view's alpha fits its map whatever their formats.
        return decode(self.listing.store.read(file), (2**16, 2**16))[0].convert("RGBA")

    def _tiles(self, index: int) -> Tensor:
        """uint8 (6, 1, 4, h, h) views, or (6, 2, 4, h, h) views and maps. A map has its view's alpha."""
        if index in self._kept:
            return self._kept[index]
        files = self.listing.frames[self.name(index)][: (1 + self.has_maps) * _COUNT]
        try:
            pictures = [self._decode(file) for file in files]
        except Unusable as error:
            raise self.failure(index, type(error)(f"has a picture that {error}")) from None
        for view, coordinates in zip(pictures, pictures[_COUNT:], strict=False):
            coordinates.putalpha(view.getchannel("A"))
        prepared = torch.from_numpy(np.stack([self.preparation.apply(picture) for picture in pictures]))
        tiles = prepared.unflatten(0, (-1, _COUNT)).transpose(0, 1)
        if index < self._room:
            self._kept[index] = tiles
        return tiles

    def _turned(self, index: int, reference: int) -> Tensor:
        tiles = sheets.from_reference(self._tiles(index), reference)
        if self.has_maps and reference:
            tiles[:, 1, :3] = sheets.rotated_coordinates(tiles[:, 1, :3], reference, self.axes)
        return tiles

    def load(self, indices: Sequence[int], noise: Noise | None = None) -> Batch:
        """Without noise, the reference is the first of `references`."""
        choices = len(self.references)
        picks = [0] * len(indices) if noise is None else noise.integers("reference", choices).tolist()
        tiles = torch.stack(
            [self._turned(index, self.references[pick]) for index, pick in zip(indices, picks, strict=True)]
        )
        colors = backgrounds(self.composite, self.kind.background, noise)

        def opaque(pictures: Tensor) -> Tensor:
            return on_background(pictures, colors).round().byte().contiguous()

        def with_alpha(groups: Tensor) -> Tensor:
            joined = sheets.to_sheet(groups)
            return torch.cat([opaque(joined), joined[:, 3:]], dim=1)

        if self.has_maps:
            maps = transformed(tiles[:, :, 1], self.steps, noise, lambda step: bool(step.scale_subject))
            source = transformed(tiles[:, :, 0], self.steps, noise, lambda _: True)
            return {"image": opaque(sheets.to_sheet(maps)), "source": with_alpha(source)}
        targets = transformed(tiles[:, :, 0], self.steps, noise, _on_targets)
        reference = transformed(tiles[:, :1, 0], self.steps, noise, lambda _: True)
        return {"image": with_alpha(targets), "source": opaque(reference[:, 0])}
