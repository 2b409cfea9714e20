"""Opens a dataset's images, and embeds them in a report."""

import base64
import io
import warnings

from PIL import Image

from anchorkit.data import Dataset, open_image
from anchorkit.errors import AnchorkitError


def photo_of(dataset: Dataset, image: int) -> Image.Image | None:
    """Return one of the dataset's images, or None if it is absent or unreadable."""
    path = dataset.image_paths[image]
    try:
        return path and open_image(path)
    except AnchorkitError as error:
        warnings.warn(f"{error} The report draws its boxes without it.", stacklevel=2)
        return None


def data_url(photo: Image.Image) -> str:
    """Return the image as a JPEG data URL."""
    jpeg = io.BytesIO()
    photo.save(jpeg, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
