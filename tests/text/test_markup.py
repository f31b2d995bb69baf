import html
import random
import re
import subprocess
import sys

import pytest
from selectolax.lexbor import LexborHTMLParser

from cnewscls.text.markup import strip_markup

TEXTS = [
    *["股市", "上涨。", "a", "1", ";", " ", "\n", "\r\n", "3 < 5", "a > b", "<红楼梦>", "AT&T "],
    *['"', "'", "-- ", "=", "&nbsp;", "&nbsp", "&amp;", "&amp;lt;", "&not", "in;", "&ldquo;"],
    *["&#20013;", "&#x6587;", "&#39", "&#151;", "<![CDATA[数据]]>"],
    *["&lt;b&gt;粗&lt;/b&gt;", "&lt;P class=&quot;x&quot;&gt;段&lt;/P&gt;"],
]
ATTRIBUTES = [' id="a"', " title='1 > 0'", ' alt="<p>\'"', " hidden", " href=/a?b&c/", '\nb = "c"', ' a=""']
SCRIPTS = [
    "if (a<b && c>d) f('<p>广告</p>')",
    "<!-- document.write('<script>广告</script>'); 广告 //-->",
    "<!-- 广告",
    "<!--> '<script>' '</scripts>' '</template>'",
]


class Pages:
    """Random well-formed HTML."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def page(self):
        if self.random.random() < 0.5:
            return self.element("span", "") + self.blocks(3)
        head = f"<meta charset=utf-8>{self.element('title', self.text())}{self.hidden()}"
        head += "<noscript><link rel=stylesheet href=a.css></noscript>"
        page = f"<html><head>{head}</head>\n<body>{self.blocks(3)}</body></html>"
        return f"<?xml version='1.0'?><!DOCTYPE html>\n{page}"

    def some(self, make):
        return "".join(make() for _ in range(self.random.randrange(4)))

    def element(self, name, content=None):
        name = self.pick([name, name, name.upper()])
        start = f"<{name}{self.some(lambda: self.pick(ATTRIBUTES))}"
        if content is None:
            return start + self.pick([">", " />"])
        return f"{start}>{content}</{name}{self.pick(['', ' '])}>"

    def text(self):
        return self.some(lambda: self.pick(TEXTS))

    def hidden(self):
        return self.pick(
            [
                self.element("script", self.pick(SCRIPTS)),
                self.element("style", "p > a { content: '<!--' }"),
                self.element("template", f"<p>甲</p>{self.element('template', '乙')}丙"),
                "<!-- <script> 注释 > -->",
                "<!---->",
            ]
        )

    def phrases(self, depth):
        makers = [
            self.text,
            self.text,
            self.hidden,
            lambda: self.element(self.pick(["br", "img", "input"])),
            lambda: self.element(self.pick(["b", "span", "noscript", "p-x"]), self.phrases(depth - 1)),
            lambda: self.element("textarea", self.text() + self.pick(["", "<p>框</p>", "<i>框</i>"])),
            lambda: self.element("iframe", self.text()),
            lambda: self.element("select", self.some(lambda: self.element("option", self.text()))),
            lambda: "<svg><title>图</title><style/><path d='M0 0'/><text>字</text></svg>",
        ]
        return self.some(lambda: self.pick(makers)()) if depth > 0 else self.text()

    def blocks(self, depth):
        def within(*names):
            inner = (lambda: within(*names[1:])) if names[1:] else None
            return self.element(names[0], self.some(inner) if inner else self.blocks(depth - 1))

        makers = [
            lambda: self.phrases(depth),
            lambda: self.element(self.pick(["p", "h2", "pre"]), self.phrases(depth)),
            lambda: within(self.pick(["div", "section", "blockquote", "footer", "noscript"])),
            lambda: within("ul", "li"),
            lambda: within("table", "tr", "td"),
            lambda: self.element("hr"),
        ]
        return self.some(lambda: self.pick(makers)()) if depth > 0 else self.text()


def by_tree(text):
    """The text of a browser's tree. Models in use were trained on this."""
    for _ in range(2):
        if re.search(r"(?i)<(?:/?[a-z][^<>]*>|!--|!\[CDATA\[|!doctype)", text):
            text = re.sub(r"<!\[CDATA\[|\]\]>", "", text)
            blocks = r"(?i)<(?=/?(?:p|br|div|li|t[dhr]|h[1-6r]|title|section|article|blockquote)\b)"
            tree = LexborHTMLParser(re.sub(blocks, " <", text))
            tree.strip_tags(["script", "style", "noscript", "template", "iframe"])
            text = tree.root.text()
        else:
            text = html.unescape(text)
    return text


def test_well_formed_pages_give_the_text_of_a_browsers_tree():
    for seed in range(1500):
        page = Pages(seed).page()
        assert strip_markup(page).split() == by_tree(page).split(), page


@pytest.mark.parametrize("name", ["script", "style", "iframe", "noscript", "template"])
def test_an_element_hides_its_content_only_if_it_is_closed(name):
    assert strip_markup(f"用<{name}>标签 主队头球破门") == "用标签 主队头球破门"
    assert strip_markup(f"<b>用&lt;{name}&gt;标签</b>主队") == "用标签主队"
    assert strip_markup(f"<{name}>广告</{name}>用<{name}>标签") == "用标签"


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("用<!--注释<b>主队</b>", "用注释主队"),
        ("<b>若</b>a<b 则主队夺冠", "若a<b 则主队夺冠"),
        ('<a href="x>主队</a>夺冠', "主队夺冠"),
        ("用<textarea>或<plaintext>标签<b>主队</b>", "用或标签主队"),
        ('<script src="a.js"/>主队<script>广告</script>', "主队"),
    ],
)
def test_nothing_that_is_left_open_hides_the_rest(raw, expected):
    assert strip_markup(raw) == expected


def test_a_page_too_long_for_one_piece_loses_nothing_at_the_seams():
    assert strip_markup("<i>&lt;文&#23383;</i>" * 20_000) == "<文字" * 20_000
    assert strip_markup("&amp;文&nbsp" * 20_000) == "&文\xa0" * 20_000


HOSTILE = """
import resource
from cnewscls.text.markup import strip_markup

resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
n = 100_000
for page, kept in [
    ("<p>" + "".join(f"<b id={i}>" for i in range(n)) + "<p>文" * n, n),
    ("<div>" * n + "文" + "</div>" * n, 1),
    ("<a" + " b='c'" * n + ">文", 1),
    *(("<b>" + (opening + "文") * n, n) for opening in ["<!--", "<script>", "<template>", "<a ", "&a"]),
    ("<b>" + "文<a b='>'" * n, n),
]:
    assert strip_markup(page).count("文") == kept, page[:30]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_hostile_markup_is_stripped_under_a_cap_that_quadratic_work_would_pass():
    subprocess.run([sys.executable, "-c", HOSTILE], check=True)
