"""V-COCO (Gupta and Malik, 2015), laid out as its repository is."""

from etils import epath
from msgspec import Struct

from hoi_jax.data.coco import Builder, read_instances
from hoi_jax.data.dataset import Dataset, Id
from hoi_jax.errors import UserError
from hoi_jax.files import parse_json, read_text
from hoi_jax.vocabulary import Role


class _Action(Struct):
    action_name: str
    role_name: list[str]
    include: list[list[str]]
    image_id: list[Id]
    ann_id: list[Id]
    label: list[int]
    role_object_id: list[Id]


def read_vcoco(file: epath.Path, text: str) -> Dataset:
    """Read `ROOT/data/vcoco/vcoco_SPLIT.json` with the boxes and photos around it."""
    actions: list[_Action] = parse_json(text, list[_Action], file)
    data = file.resolve().parent.parent
    root, ids = data.parent, data / "splits" / f"{file.stem}.ids"
    image_ids: list[Id] = [*(read_text(ids).split() if ids.exists() else []), *actions[0].image_id]
    sources = _instances_files(root)
    folders = [root / "images", root / "coco/images", root / "coco", root]
    verbs = [action.action_name for action in actions]
    builder = Builder(str(sources[0]), read_instances(sources), verbs, folders, image_ids)
    roles: list[Role] = []
    for verb, action in enumerate(actions):
        count, first_role = len(action.ann_id), len(roles)
        if (len(action.label), len(action.role_object_id)) != (count, count * len(action.role_name)):
            raise UserError(f"{file}, action {action.action_name}: its lists differ in length")
        for name, include in zip(action.role_name[1:], action.include[1:], strict=False):
            roles.append(Role(action.action_name, name, tuple(include) or None))
        for i, (annotation, label) in enumerate(zip(action.ann_id, action.label, strict=True)):
            record = f"person {annotation}"
            if person := builder.find(annotation, file, record):
                photo = builder.photos[person[0]]
                photo.labelled[person[1], verb] = True
                if label == 1:
                    photo.actions[person[1], verb] = True
                    for role, target in enumerate(action.role_object_id[count + i :: count], first_role):
                        if target not in (0, "0"):
                            builder.add_target(person, role, target, file, record)
    builder.faults = list(dict.fromkeys(builder.faults))
    return builder.build(file, roles, "v-coco")


def _instances_files(root: epath.Path) -> list[epath.Path]:
    if (own := root / "data/instances_vcoco_all_2014.json").exists():
        return [own]
    for folder in (root / "coco/annotations", root / "annotations"):
        for year in (2014, 2017):
            files = [folder / f"instances_{part}{year}.json" for part in ("train", "val")]
            if present := [file for file in files if file.exists()]:
                return present
    raise UserError(
        f"{root}: no boxes; expected data/instances_vcoco_all_2014.json or coco/annotations/instances_*.json"
    )
