"""Matching class folders to a teacher's outputs."""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from skipless.data.listing import Listing
from skipless.errors import InputError, name_list

WAYS_OUT = "`finetune=True` to first fit the teacher to them, or `ignore_labels=True` to distil without labels"


@dataclass(frozen=True)
class ClassMap:
    names: list[str]  # Of the outputs, once only `kept` are left.
    how: str
    kept: list[int] | None = None
    numbers: list[str] | None = None  # What the data calls those outputs, if it numbers its classes.

    def index(self, folders: list[str]) -> dict[str, int]:
        outputs = _positions(folders, self.numbers or self.names)
        if unknown := [name for name in folders if name not in outputs]:
            raise InputError(
                f"The validation classes {name_list(unknown)} are not among the training classes. Rename or remove "
                "them."
            )
        return outputs


def match_listing(listing: Listing, known: list[str] | None, outputs: int, only_these: bool) -> ClassMap:
    """As `match_classes`. Folders without pictures keep their places as classes, if they then fit the teacher."""
    if listing.numbered and int(listing.classes[-1]) < outputs:
        kept = list(map(int, listing.classes) if only_these else range(outputs))
        names = [known[number] if known else str(number) for number in kept]
        return ClassMap(names, "by index", kept if only_these else None, list(map(str, kept)))
    if listing.imageless:
        with suppress(InputError):
            return match_classes(sorted(listing.classes + listing.imageless), known, outputs, only_these)
    return match_classes(listing.classes, known, outputs, only_these)


def match_classes(folders: list[str], known: list[str] | None, outputs: int, only_these: bool) -> ClassMap:
    """Map `folders`, sorted or in a file's own order, to the teacher's `outputs`, whose names may be `known`."""
    matched = _positions(folders, known or [])
    if len(set(matched.values())) == len(folders):
        ordered = sorted(folders, key=matched.__getitem__)
        if len(folders) == outputs:
            return ClassMap(ordered, "by name")
        if only_these:
            return ClassMap(ordered, f"by name, {len(folders)} of the teacher's {outputs}", sorted(matched.values()))
        raise InputError(
            f"The data holds only {len(folders)} of the teacher's {outputs} classes. Add `only_these_classes=True` to "
            f"keep just those outputs, {WAYS_OUT}."
        )
    if len(folders) == outputs and all(folders[number] == name for name, number in matched.items()):
        return ClassMap(folders, "in sorted order" if folders == sorted(folders) else "in stored order")
    strangers = [name for name in folders if name not in matched]
    raise InputError(
        f"The data's {len(folders)} classes do not match the teacher's {outputs} outputs: it knows none called "
        f"{name_list(strangers)}. Add {WAYS_OUT}. (`only_these_classes` needs folders that are named as the teacher's "
        "classes are.)"
    )


def _positions(names: list[str], known: list[str]) -> dict[str, int]:
    """Of the names that are known. The very spelling counts first, as `A` and `a` may be two classes."""
    spelt = {name: number for number, name in enumerate(known)}
    alike = {class_key(name): number for name, number in spelt.items()}
    return {name: spelt.get(name, alike[class_key(name)]) for name in names if class_key(name) in alike}


def class_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()
