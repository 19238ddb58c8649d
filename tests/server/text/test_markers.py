from headrace.server.text.markers import Markers


def test_the_longest_marker_is_found_and_its_signs_mean_nothing():
    markers = Markers(dict(enumerate(["<a>", "<a>b", "<a|b>", "<.>", "[x]"])))
    found = markers.pattern.findall("<a>b <a>c <<a|b> <b> <.> x [x] <a")
    assert found == ["<a>b", "<a>", "<a|b>", "<.>", "[x]"]


def test_a_tokenizer_without_markers_finds_none():
    assert Markers({}).pattern.search("a") is None
