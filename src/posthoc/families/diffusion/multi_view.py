"""CRM's two stages (Wang et al. 2024): a picture to its object's six views, and those to coordinate maps.

Each is a denoising task whose image is a sheet of six tiles and whose source is a picture.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from posthoc.data.files.decoding import Preparation
from posthoc.data.sheets import COLUMNS, ROWS, VIEWS, cut_out, point_cloud
from posthoc.errors import PosthocError
from posthoc.families.diffusion.architectures import Edm2Config, NetworkConfig, TransformerConfig
from posthoc.families.diffusion.task import Diffusion
from posthoc.families.diffusion.views import RAY_CHANNELS, SheetNetwork
from posthoc.media.images import save_image
from posthoc.media.point_cloud import save_point_cloud
from posthoc.schema import Section
from posthoc.tasks.base import Setup
from posthoc.tasks.capabilities import HasOwnFiles, ReadsSources
from posthoc.tasks.pictures import Picture, stacked


class AcrossViews(NetworkConfig):
    across_views: bool = True
    """False keeps self-attention within each view, which then sees only itself and its source."""

    @classmethod
    def choices(cls) -> Mapping[str, type[NetworkConfig]]:
        return {"edm2": UNetViews, "dit": TransformerViews}


class UNetViews(AcrossViews, Edm2Config):
    inner_guide: Literal[False] = False


class TransformerViews(AcrossViews, TransformerConfig):
    pass


class MultiView(Diffusion, ReadsSources, HasOwnFiles):
    """`data.objects` chooses the stage."""

    ModelConfig: ClassVar[type[Section]] = UNetViews
    model: AcrossViews
    source_shape: tuple[int, int, int]

    def __init__(self, setup: Setup) -> None:
        if setup.spec.objects is None:
            raise PosthocError(
                "multi-view trains on objects, each a folder of the views 000.png to 005.png, and this data "
                "holds single pictures. Set data.objects=views."
            )
        self.objects = setup.spec.objects
        self.draws_maps = self.objects.target == "maps"
        super().__init__(setup)

    @classmethod
    def data_defaults(cls, model: Any) -> dict[str, Any]:
        return {"objects": "views"}

    def check_data(self, setup: Setup) -> None:
        if setup.model.vae:
            raise PosthocError("multi-view works on pixels. Leave model.vae unset.")

    @property
    def size(self) -> int:
        """The side of one view."""
        return self.spec.height // ROWS

    @property
    def source_channels(self) -> int:
        return self.source_shape[0]

    def appended(self, source: Tensor) -> Tensor:
        """Each map gets its own view, and each view the reference."""
        return source if self.draws_maps else source.repeat(1, 1, ROWS, COLUMNS)

    def network(self) -> nn.Module:
        tile = (self.spec.channels, self.size, self.size)
        network = self.model.network(tile, len(VIEWS), self.source_channels + RAY_CHANNELS)
        return SheetNetwork(network, self.size, self.model.across_views)

    def reference_options(self) -> dict[str, Any]:
        """The `data:` keys under which a folder of objects gives this model's sheets."""
        objects = self.objects
        return {"objects": objects.target, "background": objects.background, "resolution": self.size}

    def read_sources(self, pictures: Sequence[Picture]) -> Tensor:
        """A reference is made square without losing any of it, and put on the background of training."""
        preparation = Preparation(*self.source_shape, "pad", self.objects.background)
        sources, sizes = stacked(list(pictures), preparation)
        for picture, source, (height, width) in zip(pictures, sources, sizes, strict=True):
            if self.draws_maps and (height * COLUMNS != width * ROWS or (source[3] == 255).all()):
                raise PosthocError(
                    f"{'the image' if isinstance(picture, Tensor) else picture} is not a sheet of six views "
                    "with transparency, as the first stage writes it. To start from one picture: "
                    "posthoc sample FIRST --then THIS --image PICTURE."
                )
        return sources

    @property
    def file_endings(self) -> Sequence[str]:
        maps = [*(f"-{view}-xyz.png" for view in VIEWS), ".ply"] if self.draws_maps else []
        return [".png", *(f"-{view}.png" for view in VIEWS), *maps]

    def write_files(self, sample: Tensor, source: Tensor | None, stem: Path) -> None:
        """The sheet of views and each view as a cut-out; from the second stage, also maps and the cloud."""
        assert source is not None
        sheet = (source if self.draws_maps else sample).cpu()
        save_image(sheet, f"{stem}.png")
        views = cut_out(sheet[:3], sheet[3:])
        for name, view in zip(VIEWS, views, strict=True):
            save_image(view, f"{stem}-{name}.png")
        if self.draws_maps:
            maps = cut_out(sample.cpu(), sheet[3:])
            for name, coordinates in zip(VIEWS, maps, strict=True):
                save_image(coordinates, f"{stem}-{name}-xyz.png")
            save_point_cloud(*point_cloud(views, maps), f"{stem}.ply")
