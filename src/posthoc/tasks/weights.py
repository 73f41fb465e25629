"""Putting stored tensors into a network, strictly."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from posthoc.errors import PosthocError, first_few


def _some(names: list[str]) -> str:
    return first_few([f"'{name}'" for name in names])


def _prefix_hint(missing: list[str], unknown: list[str]) -> str:
    for name in unknown:
        if missing and name.endswith(f".{missing[0]}"):
            return (
                f" Its names carry the prefix '{name.removesuffix(missing[0])}'; weights_prefix removes one."
            )
    return ""


def load_weights(
    network: nn.Module, tensors: Mapping[str, Tensor], source: object, required: Collection[str] | None = None
) -> None:
    """Load all of `tensors`, which must include the `required` names: by default, all the network has."""
    own = network.state_dict(keep_vars=True)
    # Tied weights are stored once, under any of their names.
    covered = {id(own[name]) for name in tensors if name in own}
    missing = [name for name in (own if required is None else required) if id(own[name]) not in covered]
    unknown = [name for name in tensors if name not in own]
    faults = [f"lacks {_some(missing)}"] if missing else []
    faults += [f"has {_some(unknown)} that the network lacks"] if unknown else []
    if faults:
        raise PosthocError(
            f"{source} does not fit: it {', and '.join(faults)}.{_prefix_hint(missing, unknown)}"
        )
    for name, tensor in tensors.items():
        if tensor.shape != own[name].shape:
            raise PosthocError(
                f"{source} does not fit: '{name}' has shape {tuple(tensor.shape)}, "
                f"and the network needs {tuple(own[name].shape)}."
            )
    network.load_state_dict(tensors, strict=False)
