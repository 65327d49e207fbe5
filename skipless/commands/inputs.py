"""What the commands that take a trained model make of their data."""

from skipless.config import Config
from skipless.data.classes import ClassMap
from skipless.data.listing import NOTHING
from skipless.data.shapes import Shapes
from skipless.data.sources import DataSource
from skipless.errors import InputError
from skipless.zoo.matching import match_classifier
from skipless.zoo.models import Classifier

GENERATED_PIXELS, FEWEST_GENERATED, MOST_GENERATED = 25_000_000, 200, 2000
HEADROOM = 2.0  # Photos give larger values than generated images do, so INT8's ranges are this much wider.


def generated_source(teacher: Classifier) -> DataSource:
    preprocessing = teacher.preprocessing
    if not preprocessing.known:
        raise InputError(
            "With no `data` the images are generated, and it is not known how the model wants them normalised. Give "
            "`mean` and `std`, or `data`."
        )
    height, width = (int(side / preprocessing.crop_fraction) for side in preprocessing.size)
    count = max(FEWEST_GENERATED, min(MOST_GENERATED, GENERATED_PIXELS // (height * width)))
    return DataSource("generated images", Shapes(count, (height, width)), generated=True)


def matched_classes(teacher: Classifier, source: DataSource, config: Config) -> ClassMap | None:
    """How the data's labels map to the teacher's outputs, if it has labels and the outputs are classes."""
    unlabelled = config.labels.ignore_labels or not (teacher.classifies or config.labels.only_these_classes)
    labelled = NOTHING if unlabelled else source.train if source.train.classes else source.validation
    return match_classifier(teacher, labelled, config.labels.only_these_classes)
