"""YAML to values and back. Unquoted values keep their text, for the type of their key to read."""

import re
from contextlib import suppress
from typing import Any

import yaml

from posthoc.errors import PosthocError, first_line
from posthoc.schema.written import Written, means_none

MAX_DEPTH = 32
MAX_VALUES = 100_000
"""After YAML's aliases are expanded."""
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {"!", *(_TAG + kind for kind in ("str", "int", "float", "bool", "null", "seq", "map"))}
# YAML 1.1 wants a point and a signed exponent, and so takes 1e-4 for text.
_EXPONENT = re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$")


def _check_size(text: str, source: object) -> None:
    """Walk the parser's events, which neither recurses nor expands aliases."""
    sizes: dict[str | None, int] = {}
    unfinished: list[tuple[str | None, int]] = []
    values = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unfinished.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += MAX_VALUES if event.anchor in dict(unfinished) else sizes.get(event.anchor, 0)
        tag = getattr(event, "tag", None)
        if tag and tag not in _PLAIN_TAGS:
            raise PosthocError(f"{source} has the tag {tag}; a config holds plain values only.")
        values += 1
        if len(unfinished) > MAX_DEPTH:
            raise PosthocError(f"{source} is nested more than {MAX_DEPTH} levels deep.")
        if values > MAX_VALUES:
            raise PosthocError(f"{source} expands to more than {MAX_VALUES:,} values.")


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node)
        value = super().construct_object(node, deep=True)
        if isinstance(node, yaml.MappingNode) and node.flow_style and len(node.value) == 1:
            key, item = node.value[0]
            if item.value == "" and item.end_mark.index == node.end_mark.index - 1:
                return Written(f"{{{key.value}}}", value)  # A template, such as {class}.
        return value

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        guess = node.value
        if node.tag.removeprefix(_TAG) in ("int", "float", "bool", "null"):
            with suppress(ValueError, LookupError, OverflowError):  # 0x_ only looks like a number.
                guess = self.yaml_constructors[node.tag](self, node)
        if guess is None or node.style or (isinstance(guess, str) and not means_none(guess)):
            return guess
        return Written(node.value, guess)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key should be a name", problem_mark=key.start_mark)
            if key.value in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value}", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


_Loader.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+0123456789"))


class InvalidYamlError(PosthocError):
    """The text is not YAML at all."""


def parse_yaml(text: str, source: object) -> Any:
    try:
        _check_size(text, source)
        return yaml.load(text, _Loader)
    except PosthocError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InvalidYamlError(f"{source} is not valid YAML: {_problem(error, text)}.") from None
    except RecursionError:
        raise PosthocError(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None


def _problem(error: Exception, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark)):
        return first_line(error)
    hint = ""
    if "\\t" in str(error.problem):
        hint = "; indent with spaces, not tabs"
    elif re.search(r": +\{\w+\} *$", text[mark.index - mark.column : mark.index]):
        hint = "; put quotes around text that starts with {"
    return f"line {mark.line + 1}: {error.problem}{hint}"


class _Dumper(yaml.SafeDumper):
    """Writes text so that reading gives it back: never as a number such as 1e3, nor as a `${reference}`."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "'" if text[:1] in set("0123456789+-.") or means_none(text) else None
        if re.search("[\x85\u2028\u2029]", text):
            style = '"'  # YAML takes these for line ends unless they are escaped.
        return self.represent_scalar(_TAG + "str", text.replace("${", "\\${"), style)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict) for item in items)
        return self.represent_sequence(_TAG + "seq", items, flow_style=flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
