"""What fitting is compared with: anchors from clustering the boxes' shapes, with no regard for the grid."""

import numpy as np

import anchorkit as ak


def input_sides(dataset, recipe):
    """Return the (G, 2) widths and heights of the dataset's boxes after the recipe's resize."""
    boxes = recipe.resize.place(dataset.image_sizes).to_input(dataset.boxes, dataset.box_images)
    return (boxes[:, 2:] - boxes[:, :2]).astype(np.float64)


def lloyd(points, centres):
    """Run k-means on (n, d) points to the end. A centre that no point is nearest to stays where it is."""
    centres = centres.copy()
    nearest = None
    for _ in range(1000):
        previous = nearest
        nearest = _distances(points, centres).argmin(axis=1)
        if np.array_equal(previous, nearest):
            break
        for cluster in np.unique(nearest):
            centres[cluster] = points[nearest == cluster].mean(axis=0)
    return centres


def kmeans(points, count, rng, restarts=5):
    """Return the (count, d) centres of the best of several runs of k-means++."""

    def run():
        centres = points[rng.integers(len(points), size=1)]
        while len(centres) < count:
            weights = _distances(points, centres).min(axis=1) + 1e-12
            centres = np.vstack([centres, rng.choice(points, p=weights / weights.sum())])
        return lloyd(points, centres)

    return min(
        (run() for _ in range(restarts)), key=lambda found: _distances(points, found).min(axis=1).sum()
    )


def kmeans_recipe(dataset, recipe, *, every_level=False, seed=0):
    """Return the recipe with as many anchors per cell, from k-means on the boxes' shapes after its resize.

    The clustering is on logarithms, which like IoU weigh small and large boxes alike. Sizes and ratios are
    clustered apart where the generator multiplies them out. Sizes start from the current ones, so a level
    that no box is near keeps its own.

    Args:
        every_level: find one cell's worth of sizes and put them on every level, as guides to torchvision and
            detectron2 often do. For SizeRatioAnchors only.
    """
    generator = recipe.generator
    rng = np.random.default_rng(seed)
    logs = np.log(rng.permutation(input_sides(dataset, recipe))[:20_000])
    sizes, ratios = logs.mean(axis=1, keepdims=True), np.diff(logs)

    def ascending(centres):
        return np.exp(np.sort(centres[:, 0]))

    def by_level(values, counts):
        return [level.tolist() for level in np.split(values, np.cumsum(counts)[:-1])]

    if isinstance(generator, ak.ShapeAnchors):
        shapes = np.exp(kmeans(logs, sum(generator.anchors_per_cell), rng))
        shapes = shapes[shapes.prod(axis=1).argsort()]
        return recipe.replace(shapes=by_level(shapes, generator.anchors_per_cell))
    if isinstance(generator, ak.SSDPriors):
        return recipe.replace(
            sizes=ascending(lloyd(sizes, np.log(generator.sizes)[:, None])),
            ratios=[
                ascending(kmeans(np.abs(ratios), len(level), rng)) for level in generator.ratios_by_level
            ],
        )
    current = generator.sizes_by_level
    if every_level:
        found = ascending(kmeans(sizes, len(current[0]), rng))
    else:
        found = by_level(
            ascending(lloyd(sizes, np.log(np.concatenate(current))[:, None])), list(map(len, current))
        )
    return recipe.replace(
        sizes=found, ratios=ascending(kmeans(ratios, len(generator.ratios_by_level[0]), rng))
    )


def _distances(points, centres):
    return ((points[:, None] - centres) ** 2).sum(axis=2)
