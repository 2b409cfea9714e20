import pytest

import anchorkit as ak


@pytest.mark.slow
def test_results_show_themselves_in_a_notebook(run, shapes, tmp_path):
    found = run.predict(shapes.parent)
    assert "data:image/jpeg" in found._repr_html_() and found[0]._repr_jpeg_().startswith(b"\xff\xd8")
    assert [row["score"] for row in found.table() if row["image"] == 1] == found[1]["scores"].tolist()

    audit = ak.audit(shapes, run, advice=False)
    audit.save_report(tmp_path / "audit.html")
    assert "Anchor audit" in (tmp_path / "audit.html").read_text() and "<html" not in audit._repr_html_()
    assert {len(column) for column in audit.table().values()} == {8}
    assert (audit.table("class")["class"], audit.table("class")["boxes"]) == (["red", "blue"], [4, 4])
