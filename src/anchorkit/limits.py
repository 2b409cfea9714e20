"""The limits past which input is refused. docs/limits.md lists them."""

MAX_ANCHORS = 50_000_000
MAX_IMAGE_SIDE = 200_000
MAX_IMAGE_PIXELS = 170_000_000  # Just under the point where Pillow itself refuses.
MAX_TILES = 20_000  # in one image
MAX_TILE_PIECES = 20_000_000  # A dataset's tiles, and the pieces that they cut its boxes into.

MAX_DATASET_BYTES = 4 * 2**30
MAX_EXPORT_BYTES = 256 * 2**20  # For files that are held whole as objects, at many times their size.
MAX_RESULTS_BYTES = 512 * 2**20
MAX_LABEL_BYTES = 32 * 2**20
MAX_GZIP_RATIO = 200
MAX_FOLDER_FILES = 5_000_000
MAX_VIDEO_FRAMES = 1_000_000
MAX_CLASSES = 100_000

MAX_WEIGHTS_BYTES = 4 * 2**30
MAX_PARAMETERS = 1_000_000_000
MAX_LAYERS = 10_000

MAX_CONFIG_BYTES = 2**20
MAX_YAML_DEPTH = 50
MAX_YAML_NODES = 200_000
MAX_BASE_DEPTH = 20
MAX_BASE_FILES = 100
MAX_ARITHMETIC_STEPS = 500_000
MAX_ARITHMETIC_DEPTH = 50
MAX_ARITHMETIC_NUMBER = 1e18
