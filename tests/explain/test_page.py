import re
from html.parser import HTMLParser

import numpy as np
import pytest

from pyg_textgnn.explain import Explanation, Explanations


class PageParser(HTMLParser):
    """The tags of a page, and the text and marks of its documents."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.marks, self.view_names = [], "", [], []
        self.in_text = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.in_text |= ("class", "text") in attributes

    def handle_endtag(self, tag):
        self.in_text &= tag != "div"
        self.tags.append((f"/{tag}", {}))

    def handle_data(self, data):
        tag, attributes = self.tags[-1] if self.tags else (None, None)
        self.text += data * self.in_text
        if tag == "mark":
            self.marks.append((data, attributes))
        elif tag == "input":
            self.view_names.append(data)


def create_explanation(text, offsets, values, label="yes"):
    tokens, probabilities = [text[start:end] for start, end in offsets], {label: 0.75, f"not {label}": 0.25}
    return Explanation(text, tokens, np.array(offsets), label, probabilities, {"graph": np.array(values)})


@pytest.mark.parametrize(
    "text", ["", " \n", "  Old\tapple &amp; <b>birch</b>\n\n{{ 1 }} 東京タワーです ภาษาไทย "]
)
@pytest.mark.parametrize("name", ["default", "han"])
def test_the_page_shows_the_original_text(get_classifier, name, text):
    assert PageParser(get_classifier(name).explain([text]).to_html()).text == text


def test_text_and_labels_are_escaped():
    markup = '"><script>alert(1)</script><img src=x>'
    page = PageParser(
        create_explanation(f"{markup} {markup}", [[0, len(markup)]], [1.0], label=markup).to_html()
    )
    assert page.text == f"{markup} {markup}"
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_colors_match_values_and_overlaps_are_averaged():
    page = PageParser(create_explanation("abc de", [[0, 2], [1, 3], [4, 5]], [2.0, 1.0, -4.0]).to_html())
    assert [(text, mark["data-0"], mark["style"]) for text, mark in page.marks] == [
        ("a", "2", "--0:0.5;"),
        ("b", "1.5", "--0:0.38;"),
        ("c", "1", "--0:0.25;"),
        ("d", "-4", "--0:-1.0;"),
    ]


@pytest.mark.parametrize(
    ("name", "views"),
    [
        ("default", ["Graph part", "Lexical part", "Similarity, step 1"]),
        ("passage", ["Similarity, step 1", "Similarity, step 2", "Similarity, step 3"]),
        ("han", ["Word attention", "Sentence attention", "Word × sentence"]),
    ],
)
def test_views_depend_on_model(get_classifier, name, views):
    assert PageParser(get_classifier(name).explain(["Old apple."]).to_html()).view_names[:4] == [
        "Contribution",
        *views,
    ]


def test_notebook_repr_is_a_sandboxed_iframe():
    explanation = create_explanation('a "b" &', [[0, 1]], [1.0])
    for result in (explanation, Explanations([explanation, explanation])):
        (tag, frame), (end, _) = PageParser(result._repr_html_()).tags
        assert (tag, end) == ("iframe", "/iframe")
        assert "sandbox" in frame
        assert frame["srcdoc"] == result.to_html()


def test_save_a_slice(tmp_path):
    explanations = Explanations(
        create_explanation(text, [[0, 1]], [1.0]) for text in ("体育 \ud800", "other")
    )
    explanations[:1].save(tmp_path / "page.html")
    assert PageParser((tmp_path / "page.html").read_text("utf-8")).text == "体育 ?"


def test_top_sums_contributions_over_occurrences():
    explanation = create_explanation("a b a c", [[0, 1], [2, 3], [4, 5], [6, 7]], [1.0, 1.5, 1.0, -3.0])
    assert explanation.top(2) == [("a", 2.0), ("b", 1.5)]


def test_page_lists_top_other_labels_and_words_of_each_sign():
    probabilities = {"a": 0.05, "b": 0.4, "c": 0.1, "d": 0.3, "e": 0.15}
    offsets, values = np.array([[0, 1], [2, 3], [4, 5], [6, 7]]), np.array([-1.0, 2.0, 0.0, -3.0])
    html = Explanation("w x y z", list("wxyz"), offsets, "d", probabilities, {"graph": values}).to_html()
    assert re.findall(r"<span>(\w) [\d.]+%</span>", html) == ["b", "e", "c"]
    assert re.findall(r"<bdi>(\w)</bdi> (\S+?)<", html) == [("x", "+2"), ("z", "-3"), ("w", "-1")]
