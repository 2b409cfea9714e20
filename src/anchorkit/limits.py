"""The limits past which input is refused. docs/limits.md lists them."""

MAX_ANCHORS = 50_000_000
MAX_IMAGE_SIDE = 200_000
MAX_IMAGE_PIXELS = 170_000_000  # Just under the point where Pillow itself refuses.

MAX_DATASET_BYTES = 2 * 2**30
MAX_EXPORT_BYTES = 256 * 2**20  # For files that are held whole as objects, at many times their size.
MAX_LABEL_BYTES = 32 * 2**20
MAX_GZIP_RATIO = 200
MAX_FOLDER_FILES = 5_000_000
MAX_CLASSES = 100_000

MAX_CONFIG_BYTES = 2**20
MAX_YAML_DEPTH = 50
MAX_YAML_NODES = 200_000
MAX_BASE_DEPTH = 20
MAX_BASE_FILES = 100
MAX_ARITHMETIC_STEPS = 500_000
MAX_ARITHMETIC_DEPTH = 50
MAX_ARITHMETIC_NUMBER = 1e18
