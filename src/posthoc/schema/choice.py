"""Sections that can take each other's place, each with keys of its own."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from posthoc.errors import PosthocError, suggestion
from posthoc.schema import Section


class Choice(Section):
    """The key `chosen_by` names one of `choices`, which all have it as a field.

    A subclass that is not among them stands for itself alone.
    """

    chosen_by: ClassVar[str]

    @classmethod
    @abstractmethod
    def choices(cls) -> Mapping[str, type[Any]]: ...

    @classmethod
    def _chosen(cls, values: Any, where: str) -> type[Self]:
        if not (isinstance(values, Mapping) and cls.chosen_by in values and cls in cls.choices().values()):
            return cls
        name = str(values[cls.chosen_by])
        if name not in cls.choices():
            hint = suggestion(name, cls.choices())
            raise PosthocError(f"there is no {_key(where, cls.chosen_by)} '{name}'.{hint}")
        return cls.choices()[name]

    @classmethod
    def _foreign_keys(cls) -> dict[str, str]:
        """Each key that only other choices have, with the first of them."""
        others = reversed(list(cls.choices().items())) if cls in cls.choices().values() else ()
        return {
            key: name for name, other in others for key in other.model_fields if key not in cls.model_fields
        }

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        """As the chosen class, which is this one if `values` name none."""
        chosen = cls._chosen(values, where)
        for key, name in chosen._foreign_keys().items():
            if isinstance(values, Mapping) and key in values:
                choice = f"{_key(where, cls.chosen_by)}={name}"
                raise PosthocError(f"{_key(where, key)} is for {choice}. Choose that, or drop the key.")
        return super(Choice, chosen).parse(values, where)

    @classmethod
    def without_leftovers(cls, values: dict[str, Any], where: str, own: Collection[str]) -> dict[str, Any]:
        """Without the keys that a recipe set for another choice. `own` has the dotted keys the user set."""
        if _key(where, cls.chosen_by) not in own:
            return values
        foreign = cls._chosen(values, where)._foreign_keys()
        return {key: value for key, value in values.items() if key not in foreign or _key(where, key) in own}


def _key(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name
