"""anchorkit show"""

from anchorkit.cli.options import Changes, ImageSize, RecipeOption, open_recipe, parse_size


def show(
    recipe: RecipeOption = "retinanet",
    /,
    *,
    image_size: ImageSize = None,
    changes: Changes = None,
    parts: bool = False,
) -> None:
    """Print a recipe's levels, strides, cell anchors and counts.

    Args:
        parts: Print every part and setting instead, as a recipe file.
    """
    size, loaded = parse_size(image_size), open_recipe(recipe, image_size, changes)
    from anchorkit.recipes.file import recipe_to_yaml
    from anchorkit.report.audit.terminal import recipe_blocks
    from anchorkit.report.blocks import print_blocks

    if parts:
        print(recipe_to_yaml(loaded), end="")
        return
    # The resize rule alone would forget whether HxW was upright.
    padded = tuple(loaded.resize.place([size]).padded[0].tolist()) if isinstance(size, tuple) else None
    print_blocks(recipe_blocks(loaded, loaded.anchors(padded)))
