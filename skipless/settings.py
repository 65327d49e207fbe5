"""Reading a YAML file of settings, with the line of any mistake."""

import math
from pathlib import Path
from typing import Any, get_args, get_type_hints

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from skipless.errors import InputError, did_you_mean, first_line, name_list
from skipless.paths import check_file

LARGEST_FILE = 256 * 1024
DEEPEST, MOST_VALUES = 20, 100_000


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)


class SettingsFile:
    def __init__(self, path: Path, kind: str, version: int) -> None:
        self.path = path
        check_file(path, f"the {kind} as a YAML file")
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} is over {LARGEST_FILE >> 10} KiB, so it is no {kind}. Give a YAML file.")
        content = path.read_bytes()
        try:
            self._check_size(content)
            self.root, self.values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
        except yaml.MarkedYAMLError as error:
            line = (error.context_mark if "end" in str(error.problem) else None) or error.problem_mark
            raise InputError(f"{path}, line {line.line + 1 if line else 1}: {error.problem}. Mend the YAML.") from None
        except InputError:
            raise
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise InputError(f"{path} cannot be read as YAML: {first_line(error)}. Save it as UTF-8 text.") from None
        self._check_keys(self.root, set())
        if not isinstance(self.values, dict):
            raise self.mistake((), f"A {kind} is a mapping of fields. Write one field a line, as name: value")
        if isinstance(stored := self.values.get("format_version"), int) and stored > version:
            raise self.mistake(("format_version",), f"This {kind} is for a newer skipless. Upgrade to use it")

    def read[Settings: Section](self, kind: type[Settings]) -> Settings:
        try:
            return kind.model_validate(self.values)
        except ValidationError as error:
            # A misspelt field is also a missing one.
            raise self._explained(kind, min(error.errors(), key=lambda each: each["type"] == "missing")) from None

    def mistake(self, place: tuple[Any, ...], reason: object) -> InputError:
        """The error for the deepest part of `place`, a path of keys and positions, that the file has."""
        node, line = self.root, self.root.start_mark.line if self.root else 0
        for step in place:
            if isinstance(node, yaml.MappingNode):
                key, node = next((pair for pair in node.value if pair[0].value == step), (None, None))
                line = line if key is None else key.start_mark.line
            elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = node.value[step]
                line = node.start_mark.line
        return InputError(f"{self.path}, line {line + 1}: {str(reason).rstrip('.')}.")

    def _check_size(self, content: bytes) -> None:
        """Before anything is built, since a few aliases of aliases can stand for billions of values."""
        opened: list[tuple[str | None, float]] = []  # Each collection's anchor, and the values before it.
        sizes: dict[str | None, float] = {}
        values = 0.0
        for event in yaml.parse(content, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values))
                sizes[event.anchor] = math.inf  # It would hold itself.
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = opened.pop()
                sizes[anchor] = values - before
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
            if len(opened) > DEEPEST or values > MOST_VALUES:
                limit = f"{DEEPEST} levels of nesting" if len(opened) > DEEPEST else f"{MOST_VALUES:,} values"
                raise InputError(f"{self.path} is over the limit of {limit}, with its aliases spelt out. Simplify it.")

    def _check_keys(self, node: yaml.Node | None, seen: set[yaml.Node | None]) -> None:
        """YAML would let the last of two equal keys win without a word."""
        if node in seen or not isinstance(node, yaml.CollectionNode):
            return
        seen.add(node)
        keys: set[str] = set()
        for child in node.value:
            if isinstance(node, yaml.MappingNode):
                key, child = child
                if key.value in keys:
                    raise InputError(
                        f"{self.path}, line {key.start_mark.line + 1}: {key.value} is given twice. Keep one."
                    )
                keys.add(key.value)
            self._check_keys(child, seen)

    def _explained(self, kind: type, error: Any) -> InputError:
        place = error["loc"]
        *outer, field = [step for step in place if isinstance(step, str)] or [""]
        if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            known = _fields(kind, outer)
            near = did_you_mean(field.lower(), known)
            return self.mistake(place, f"There is no field {field} here. {near}The fields are {name_list(known, 30)}")
        if error["type"] == "missing":
            return self.mistake(place, f"{field} is missing. Add it")
        if error["type"] == "value_error":
            return self.mistake(place, error["ctx"]["error"])
        mapping = error["type"] in ("model_type", "dataclass_type")
        wanted = "Give a mapping of fields" if mapping else error["msg"].replace("Input should be", "Give")
        return self.mistake(place, f"{field} is wrong. {wanted}")


def _fields(kind: Any, path: list[str]) -> list[str]:
    """The fields of the section at this path."""
    while get_args(kind):
        kind = get_args(kind)[0]
    hints = get_type_hints(kind)
    return _fields(hints[path[0]], path[1:]) if path else list(getattr(kind, "model_fields", hints))
