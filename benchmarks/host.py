"""Count the operations that the host issues for `loss` and its backward pass on a GPU. It needs no GPU.

    python benchmarks/host.py [--list PRESET]

The step is on meta tensors, with 8 images of 20 boxes. Kernel launches count; views and bare allocations do
not. It would fail if the host waited for the device.
"""

import argparse
import sys
from pathlib import Path

import anchorkit as ak

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.host_work import warm_step


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--list", choices=ak.presets(), help="name each of one preset's operations")
    if chosen := parser.parse_args().list:
        print(*warm_step(chosen, from_maps=True).operations, sep="\n")
        return
    print(
        "| Preset | Flat outputs | Maps | Our kernels among those | Uploads "
        "| Packed targets | Their uploads |"
    )
    print("|---|" + "--:|" * 6)
    for name in ak.presets():
        if ak.preset(name).box_head is None:
            flat, maps, packed = (
                warm_step(name, False),
                warm_step(name, True),
                warm_step(name, True, packed=True),
            )
            launches = [operation for operation in maps.operations if operation.startswith("launch")]
            lists = (
                flat.operations,
                maps.operations,
                launches,
                maps.uploads,
                packed.operations,
                packed.uploads,
            )
            print(f"| `{name}` |", " | ".join(str(len(entries)) for entries in lists), "|")


if __name__ == "__main__":
    main()
