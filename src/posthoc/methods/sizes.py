"""Limits on a network's size, so that a slip of the finger is refused before it fills the memory."""

from typing import Annotated, Any

from pydantic import Field

MAX_WIDTH = 8192
MAX_EDGE = 8192
"""Of a generated frame, in pixels."""
Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Depth = Annotated[int, Field(ge=0, le=256)]


def check_heads(config: Any) -> Any:
    """A validator for a transformer's section."""
    if config.width % config.heads:
        raise ValueError(f"width {config.width} cannot be split into {config.heads} heads.")
    return config
