from .dataset import Dataset as Dataset
from .pixels import open_image as open_image
from .read import ANNOTATION_SUFFIXES as ANNOTATION_SUFFIXES
from .read import FORMATS as FORMATS
from .read import read_dataset as read_dataset
from .screen import ANY_CLASS as ANY_CLASS
from .screen import Skipped as Skipped
