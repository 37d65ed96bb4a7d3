"""The names that a model or a data set knows: objects, verbs, roles and allowed pairs."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int
from msgspec import Struct

PERSON = "person"

# COCO's classes by category id, with an empty name for each id that it skips.
COCO_SLOTS = tuple(
    """,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,\
parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,handbag,\
tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,\
tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,\
hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,mouse,remote,\
keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,teddy bear,\
hair drier,toothbrush""".split(",")  # noqa: SIM905
)
COCO_OBJECTS = tuple(name for name in COCO_SLOTS if name)


def canonical(name: str) -> str:
    """The form in which names are compared, so that HICO-DET's `hot_dog` is COCO's `hot dog`."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


def positions(names: Iterable[str], among: Iterable[str]) -> Int[np.ndarray, " names"]:
    """Where each name stands in `among`, or -1."""
    index = {canonical(name): i for i, name in enumerate(among)}
    return np.array([index.get(canonical(name), -1) for name in names], np.int32)


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(canonical(name), name)
    return tuple(first.values())


class Role(Struct, frozen=True):
    """One kind of target of a verb, such as the `instr` of `cut`. `objects` is None where any class will do."""

    verb: str
    name: str
    objects: tuple[str, ...] | None = None

    @property
    def title(self) -> str:
        return f"{self.verb} {self.name}"


class Vocabulary(Struct, frozen=True, dict=True):
    objects: tuple[str, ...]
    verbs: tuple[str, ...] = ()
    roles: tuple[Role, ...] = ()

    @cached_property
    def person(self) -> int:
        return int(positions([PERSON], self.objects)[0])

    @cached_property
    def role_titles(self) -> tuple[str, ...]:
        return tuple(role.title for role in self.roles)

    @cached_property
    def verb_of_role(self) -> Int[np.ndarray, " roles"]:
        return positions([role.verb for role in self.roles], self.verbs)

    @cached_property
    def allowed(self) -> Bool[np.ndarray, "objects roles"]:
        table = np.ones((len(self.objects), len(self.roles)), bool)
        for r, role in enumerate(self.roles):
            if role.objects is not None:
                table[:, r] = positions(self.objects, role.objects) >= 0
        return table


def union(vocabularies: Sequence[Vocabulary]) -> Vocabulary:
    roles: dict[str, Role] = {}
    for role in (role for vocabulary in vocabularies for role in vocabulary.roles):
        first = roles.get(canonical(role.title), role)
        objects = None if first.objects is None or role.objects is None else first.objects + role.objects
        roles[canonical(role.title)] = Role(first.verb, first.name, objects and distinct(objects))
    return Vocabulary(
        distinct(name for vocabulary in vocabularies for name in vocabulary.objects),
        distinct(name for vocabulary in vocabularies for name in vocabulary.verbs),
        tuple(roles.values()),
    )
