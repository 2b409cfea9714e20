"""Small darknet models, with random weights written as the format describes them."""

import struct

import numpy as np

ANCHORS = "anchors=4,5, 8,10, 12,9, 20,24, 30,28, 50,44\nclasses=2\nnum=6\nscale_x_y=1.1"


def conv(filters, size=1, activation="leaky", norm=1, **others):
    lines = "".join(f"{key}={value}\n" for key, value in ({"stride": 1} | others).items())
    return (
        f"[convolutional]\nbatch_normalize={norm}\nfilters={filters}\nsize={size}\npad=1\n{lines}"
        f"activation={activation}\n"
    )


def head(mask, extra="", activation="linear"):
    return conv(21, activation=activation, norm=0) + f"[yolo]\nmask={mask}\n{ANCHORS}\n{extra}\n"


def cfg(body, **head_options):
    """Return a network of strides 8 and 4 around `body`, which keeps the size and gives 8 channels."""
    return (
        "[net]\nwidth=64\nheight=32\nchannels=3\n"
        + conv(8, 3, stride=2)
        + "[maxpool]\nsize=2\nstride=2\n"
        + body
        + conv(8, 3, stride=2)
        + head("3,4,5", **head_options)
        + "[route]\nlayers=-3\n[upsample]\nstride=2\n[route]\nlayers=-1,1\n"
        + head("0,1,2", **head_options)
    )


def write_model(folder, text, version=(0, 2)):
    """Write net.cfg, net.weights and net.names. Return the weights' path."""
    random, channels, values = np.random.default_rng(0), [], []
    for section in text.split("[")[2:]:
        kind, _, rest = section.partition("]")
        options = dict(line.split("=") for line in rest.splitlines() if "=" in line)
        count, groups = channels[-1] if channels else 3, int(options.get("groups", 1))
        if kind == "convolutional":
            filters, fan_in = int(options["filters"]), count // groups * int(options["size"]) ** 2
            values.append(random.normal(0, 0.3, filters))
            if options["batch_normalize"] == "1":
                values += [random.uniform(0.5, 1.5, filters) for _ in ("scales", "means", "variances")]
            values.append(random.normal(0, 1.5 / fan_in**0.5, filters * fan_in))
            count = filters
        elif kind == "route":
            count = sum(channels[int(source)] for source in options["layers"].split(",")) // groups
        channels.append(count)
    header = struct.pack("<3iq" if version >= (0, 2) else "<4i", *version, 0, 1000)
    (folder / "net.cfg").write_text(text)
    (folder / "net.names").write_text("Blue\ngreen\n")
    (folder / "net.weights").write_bytes(header + np.concatenate(values).astype("<f4").tobytes())
    return folder / "net.weights"
