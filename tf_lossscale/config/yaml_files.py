"""YAML, through PyYAML's safe loader."""

import functools
from typing import Any

import yaml

from tf_lossscale.config.settings import unique
from tf_lossscale.rules import checks

# An alias repeats a whole block, so a short file can stand for any number of values.
_MAX_VALUES = 1_000_000
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """The safe loader in Python: the one in C ends the process on deep nesting."""

    def construct_document(self, node: yaml.Node) -> Any:
        blocks: list[yaml.MappingNode] = []

        @functools.cache
        def size(part: yaml.Node) -> int:
            if isinstance(part, yaml.MappingNode):
                blocks.append(part)
                return 1 + sum(size(value) + size(key) for key, value in part.value)
            return 1 + sum(map(size, part.value)) if isinstance(part, yaml.SequenceNode) else 1

        if size(node) > _MAX_VALUES:
            raise ValueError("The file's aliases make over a million values. Is it the right one?")
        # Taken before blocks are merged, since a key may override one that `<<` brings in.
        written = [[pair for pair in block.value if pair[0].tag != _MERGE] for block in blocks]
        value = functools.partial(self.construct_object, deep=True)
        for pairs in written:
            unique((value(k), value(v)) for k, v in pairs if isinstance(k, yaml.ScalarNode))
        return super().construct_document(node)


# A project's own tag, such as `!include`, is not followed: its name stands in for the value.
_Loader.add_constructor(None, lambda _, node: node.tag)
# No setting is a date, and a run's name that looks like one need not be valid.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)


def parse(text: str) -> Any:
    """Returns the values in YAML text. Errors give the line."""
    try:
        values = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        reason = checks.shortened(", ".join(filter(None, [error.context, error.problem])), 200)
        raise ValueError(
            f"Not valid YAML: {reason} (at line {error.problem_mark.line + 1})."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"Not valid YAML: {error.reason} (at line {line}).") from None
    return {} if values is None else values
