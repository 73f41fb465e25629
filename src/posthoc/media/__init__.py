"""Image and video grids."""

from posthoc.media.images import image_grid, save_image, save_image_grid
from posthoc.media.video import save_video_grid

__all__ = ["image_grid", "save_image", "save_image_grid", "save_video_grid"]
