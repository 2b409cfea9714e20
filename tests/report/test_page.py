import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from support.audits import HOSTILE, one_image, scattered

import anchorkit as ak
from anchorkit.report.audit.page import audit_page
from anchorkit.report.fit.page import fit_page

PANELS = {"sizes", "by-size", "by-class", "levels", "causes", "images", "config"}

# Runs in a page of its own, around the report in frames of a desktop's and a phone's width.
PROBE = """<script>onload = () => { document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    scripts: page.scripts.length,
    classes: [...page.querySelectorAll("#by-class tbody th")].map(cell => cell.textContent),
    plot: page.querySelector("#sizes svg").getBoundingClientRect().width,
    bar: page.querySelector("#by-size .bar").getBoundingClientRect().width,
  }))) }</script>"""


def panels(page):
    return set(re.findall(r'<section id="([\w-]+)"', page))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    photo = tmp_path_factory.mktemp("photos") / "photo.png"
    Image.new("RGB", (200, 120), "navy").save(photo)
    plain, names = scattered([(120, 200)] * 2), [*HOSTILE, "long" * 60]
    dataset = ak.Dataset.from_arrays(
        np.split(plain.boxes, 2),
        (120, 200),
        np.split(np.arange(len(plain.boxes)) % len(names), 2),
        class_names=names,
        image_names=['"><img src=x>.png', "x" * 300],
        image_paths=[photo, None],
    )
    return audit_page(
        [ak.audit(dataset, ak.preset("retinanet", name="</pre><script>", image_size=256))], "<b>"
    )


@pytest.mark.slow
def test_the_audits_page_is_whole_and_offline(page):
    assert panels(page) == PANELS | {"advice", "next", "label-problems"}
    assert re.search(r"<h1>Training never sees \d+ of 52 boxes", page)
    assert page.count("data:image/jpeg") == page.count("no picture found") == 1
    assert "ANCHOR_GENERATOR" in page
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:href|src)="([^"]*)"', page))
    assert not re.search("<script|<img|\x1b", page)


@pytest.mark.usefixtures("quick_fits")
def test_the_fits_page_shows_before_and_after():
    fit = ak.fit(
        scattered([(120, 200)] * 24, per_image=8), ak.preset("yolov3", shapes=[[(300, 300)] * 3] * 3)
    )
    page = fit_page(fit, "data")
    assert panels(page) == PANELS | {"comparison", "label-problems"}
    assert f"<h1>Fitted anchors cover {fit.after.covered / fit.after.boxes:.1%}" in page
    assert page.count("width, input pixels</text>") == 2
    assert html.unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]) == ak.export_config(
        fit.recipe, "darknet"
    )


@pytest.mark.parametrize(
    "recipe", [ak.preset("ssd300"), ak.preset("retinanet", assigner=ak.WassersteinAssigner())]
)
def test_a_recipe_that_no_framework_takes_is_given_as_our_file(recipe):
    page = audit_page([ak.audit(one_image([0, 0, 9, 9]), recipe, advice=False)], "data")
    assert "<pre>anchorkit_recipe: 1" in page


def test_a_damaged_photograph_is_a_warning(tmp_path):
    (tmp_path / "a.jpg").write_text("not a picture")
    audit = ak.audit(one_image([0, 0, 9, 9], image_paths=[tmp_path / "a.jpg"]), advice=False)
    with pytest.warns(UserWarning, match="a.jpg"):
        assert "no picture found" in audit_page([audit], "data")


def test_no_boxes():
    assert "no usable boxes" in audit_page([ak.audit(ak.Dataset.from_arrays([[]], (9, 9)))], "data")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_at_desktop_and_phone_widths(page, tmp_path):
    frames = "".join(
        f'<iframe width="{width}" srcdoc="{html.escape(page)}"></iframe>' for width in (1280, 360)
    )
    (tmp_path / "probe.html").write_text(f'<meta charset="utf-8">{PROBE}{frames}', encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking dump-dom"
    flags += " disable-component-update disable-sync"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    shown = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, encoding="utf-8", timeout=120
    )
    desktop, phone = json.loads(html.unescape(re.search("<body>(.*)</body>", shown.stdout)[1]))

    for view in (desktop, phone):
        assert view["overflow"] == view["scripts"] == 0
        assert {*HOSTILE[:-1], r"a\x1b[31m\nb"} <= set(view["classes"])
        assert view["plot"] > 280 and view["bar"] > 100
