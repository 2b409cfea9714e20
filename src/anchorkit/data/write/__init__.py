"""Writers of a dataset as COCO, YOLO or DOTA, with a copy of each image that is found."""

from anchorkit.data.write.coco import write_coco
from anchorkit.data.write.dota import write_dota
from anchorkit.data.write.yolo import write_yolo

__all__ = ["write_coco", "write_dota", "write_yolo"]
