"""The format for a user's own data: COCO JSON, plus `verbs` and `interactions`. Plain COCO is read too."""

import dataclasses
from collections import defaultdict

from etils import epath
from msgspec import Struct

from hoi_jax.data.coco import Annotation, Builder, Category, Image, Instances
from hoi_jax.data.dataset import Dataset, Fault, Id, Orientation
from hoi_jax.errors import UserError, choices
from hoi_jax.files import AnyPath, parse_json, write_json
from hoi_jax.vocabulary import PERSON, Role, Vocabulary, canonical, distinct, positions

DEFAULT_ROLE = "obj"


class _Role(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    objects: list[str] | str | None = None


class _Verb(Struct, forbid_unknown_fields=True):
    name: str
    roles: list[_Role | str] | None = None


class _Interaction(Struct, forbid_unknown_fields=True, omit_defaults=True):
    person: Id
    verb: str
    role: str | None = None
    object: Id | None = None
    id: Id | None = None
    image_id: Id | None = None


class _File(Instances, omit_defaults=True):
    verbs: list[_Verb | str] | None = None
    interactions: list[_Interaction] | None = None
    orientation: Orientation | None = None


def read_own(file: epath.Path, text: str) -> Dataset:
    content: _File = parse_json(text, _File, file)
    here, split = file.resolve().parent, file.stem.removeprefix("instances_")
    roots = [here, here.parent] if here.name == "annotations" else [here]
    folders = [root / folder for root in roots for folder in (f"images/{split}", split, "images", "")]
    if content.verbs is None and content.interactions is None:
        return Builder(str(file), content, (), folders).build(file, (), "coco")
    if not content.verbs or content.interactions is None:
        raise UserError(f"{file}: it needs both `verbs` and `interactions`")
    verbs = [_Verb(verb) if isinstance(verb, str) else verb for verb in content.verbs]
    if len(distinct(verb.name for verb in verbs)) < len(verbs):
        raise UserError(f"{file}: a verb is listed twice")
    builder = Builder(str(file), content, [verb.name for verb in verbs], folders)
    person = positions([PERSON], builder.objects)[0]
    if person < 0:
        raise UserError(f"{file}: no category is called {PERSON!r}")
    for photo in builder.photos:
        photo.labelled[(photo.labels == person) & ~photo.crowd] = True
    for annotation in content.annotations:
        if annotation.unlabelled and (place := builder.find(annotation.id, file, "")):
            builder.photos[place[0]].labelled[place[1]] = False
    roles = _declared_roles(verbs, content.interactions)
    _add_interactions(builder, content.interactions, [Role(verb, role.name) for verb, role in roles])
    dataset = builder.build(
        file, [Role(verb, role.name) for verb, role in roles], "own", orientation=content.orientation
    )
    return _with_allowed_objects(dataset, [role for _, role in roles])


def _declared_roles(verbs: list[_Verb], interactions: list[_Interaction]) -> list[tuple[str, _Role]]:
    """A verb that lists no `roles` has those that its interactions use."""
    used = defaultdict(list)
    for interaction in interactions:
        if interaction.role or interaction.object is not None:
            used[canonical(interaction.verb)].append(interaction.role or DEFAULT_ROLE)
    return [
        (verb.name, _Role(role) if isinstance(role, str) else role)
        for verb in verbs
        for role in (distinct(used[canonical(verb.name)]) if verb.roles is None else verb.roles)
    ]


def _add_interactions(builder: Builder, interactions: list[_Interaction], roles: list[Role]) -> None:
    roles_of: dict[str, dict[str, int]] = defaultdict(dict)
    for number, role in enumerate(roles):
        roles_of[canonical(role.verb)][canonical(role.name)] = number
    verbs = positions([interaction.verb for interaction in interactions], builder.verbs)
    for number, (interaction, verb) in enumerate(zip(interactions, verbs, strict=True)):
        record, own = f"interactions[{number}]", roles_of[canonical(interaction.verb)]
        person = builder.find(interaction.person, builder.file, record)
        if person is None:
            continue
        photo, cause = builder.photos[person[0]], None
        if verb < 0:
            cause = f"unknown verb {interaction.verb!r}; {choices(interaction.verb, builder.verbs)}"
        elif not photo.labelled[person[1], verb]:
            cause = f"annotation {interaction.person} is not a person, or is a crowd or unlabelled"
        elif interaction.role and canonical(interaction.role) not in own:
            cause = f"{interaction.verb!r} has no role {interaction.role!r}; {choices(interaction.role, own)}"
        elif interaction.object is not None and not interaction.role and len(own) != 1:
            cause = f"{interaction.verb!r} has {len(own)} roles, so an `object` needs a `role`"
        if cause:
            builder.faults.append(Fault(builder.file, record, cause))
            continue
        photo.actions[person[1], verb] = True
        if interaction.object is not None:
            index = own[canonical(interaction.role)] if interaction.role else next(iter(own.values()))
            builder.add_target(person, index, interaction.object, builder.file, record)


def _with_allowed_objects(dataset: Dataset, declared: list[_Role]) -> Dataset:
    """A role allows the classes that it lists, any class if it says "any", and otherwise those seen with it."""
    vocabulary, roles = dataset.vocabulary, []
    seen: dict[int, set[int]] = defaultdict(set)
    for photo in dataset.photos:
        for _, number, target in photo.pairs:
            seen[number].add(photo.labels[target])
    for number, (role, given) in enumerate(zip(vocabulary.roles, declared, strict=True)):
        names = [given.objects] if isinstance(given.objects, str) else given.objects
        if given.objects == "any":
            roles.append(role)
            continue
        for name in names or ():
            if positions([name], vocabulary.objects)[0] < 0:
                raise UserError(
                    f"{dataset.file}, role {role.title}: unknown category {name!r}; {choices(name, vocabulary.objects)}"
                )
        roles.append(Role(role.verb, role.name, tuple(names or (vocabulary.objects[i] for i in sorted(seen[number])))))
    return dataclasses.replace(dataset, vocabulary=Vocabulary(vocabulary.objects, vocabulary.verbs, tuple(roles)))


def write_own(dataset: Dataset, file: AnyPath) -> None:
    """Write any Dataset's labels in this format."""
    vocabulary = dataset.vocabulary
    images, interactions = [], []
    annotations: list[Annotation] = []
    for photo in dataset.photos:
        first = len(annotations) + 1
        images.append(Image(photo.id, photo.file_name, photo.width, photo.height))
        for row, (x1, y1, x2, y2) in enumerate(photo.boxes.tolist()):
            label, crowd = int(photo.labels[row]), bool(photo.crowd[row])
            unlabelled = bool(label == vocabulary.person and not photo.labelled[row].any())
            box = (x1, y1, x2 - x1, y2 - y1)
            annotations.append(Annotation(first + row, photo.id, label + 1, box, iscrowd=crowd, unlabelled=unlabelled))
        unpaired = photo.actions.copy()
        for person, number, target in photo.pairs.tolist():
            role = vocabulary.roles[number]
            interactions.append(_Interaction(first + person, role.verb, role.name, first + target))
            unpaired[person, vocabulary.verb_of_role[number]] = False
        interactions += [
            _Interaction(first + int(row), vocabulary.verbs[verb])
            for row, verb in zip(*unpaired.nonzero(), strict=True)
        ]
    categories = [Category(i + 1, name) for i, name in enumerate(vocabulary.objects)]
    verbs: list[_Verb | str] = [
        _Verb(
            verb,
            [
                _Role(r.name, "any" if r.objects is None else list(r.objects))
                for r in vocabulary.roles
                if r.verb == verb
            ],
        )
        for verb in vocabulary.verbs
    ]
    write_json(file, _File(images, annotations, categories, verbs, interactions, dataset.photos[0].orientation))
