"""From detections to COCO's AP, a reason for each miss, and what to change. It needs no model and no image."""
