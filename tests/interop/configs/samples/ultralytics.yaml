nc: 7
scales:
  n: [0.5, 0.25, 1024]
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, SCDown, [32, 3, 2]]  # stride 4
  - [-1, 2, C3k2, [32, False]]
  - [-1, 1, ADown, [64]]
  - [-1, 1, Conv, [64, 3, 2]]  # stride 16
head:
  - [-1, 1, nn.Upsample, [None, 2, "nearest"]]
  - [[-1, 3], 1, Concat, [1]]
  - [[2, 6, 4], 1, Detect, [nc]]
