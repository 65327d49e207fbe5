"""A model and labelled images, checked and made to fit each other."""

from dataclasses import replace

from skipless.config import ModelConfig
from skipless.data.classes import ClassMap, match_listing
from skipless.data.folders import is_empty
from skipless.data.listing import Files, Listing
from skipless.data.sources import DataSource
from skipless.errors import InputError, name_list
from skipless.serialization.store import packed
from skipless.zoo.heads import keep_outputs, reset_head
from skipless.zoo.models import Classifier, open_model


def labelled_classes(source: DataSource) -> list[str]:
    """The classes to train a last layer for."""
    train = source.train
    if len(train.classes) < 2 or (source.validation and not source.validation.classes):
        raise InputError(f"Training needs labels for two or more classes. Give {source.name} one folder a class.")
    check_no_empty_class(train)
    return train.class_names()


def check_no_empty_class(train: Listing) -> None:
    if isinstance(train, Files) and (empty := [name for name in train.imageless if is_empty(train.folder / name)]):
        raise InputError(
            f"The class folder {name_list(empty)} in {train.folder} is empty, and leaving it out would shift the later "
            "labels. Put images in it, or remove it."
        )


def match_classifier(teacher: Classifier, listing: Listing, only_these: bool) -> ClassMap | None:
    """How the folders map to the teacher's outputs. With `only_these` it loses the others."""
    if not listing.classes:
        return None
    classes = match_listing(listing, teacher.classes, teacher.outputs, only_these)
    if classes.kept is not None:
        keep_outputs(teacher.head, classes.kept)
    teacher.classes = classes.names
    return classes


def classifier_for(config: ModelConfig, source: DataSource) -> Classifier:
    """The model with one output a class, and random weights unless it is a run or `config` names some."""
    folders = labelled_classes(source)
    if config.num_classes not in (None, len(folders)):
        raise InputError(f"{source.name} has {len(folders)} classes, not {config.num_classes}. Drop `num_classes`.")
    classifier = open_model(
        replace(config, num_classes=None if config.weights else len(folders)), source, pretrained=False
    )
    if classifier.outputs != len(folders):
        reset_head(classifier.head, len(folders))
        classifier.new_head = True
    classifier.classes = folders
    packed(classifier.model, classifier.preprocessing.example(), {})  # Better to learn now that it cannot be saved.
    return classifier
