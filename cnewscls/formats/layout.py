"""Telling a file's layout from the flags, its name and its first bytes. All guessing is here.

One document a line is never a silent last resort: a file that is something else is read as that, or
refused with the flag or the conversion that settles it.
"""

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise

from cnewscls.errors import InputError
from cnewscls.formats.labels import FASTTEXT_PREFIX, MAX_LABEL_CHARS, read_class_list, tidy_label
from cnewscls.formats.location import named_format
from cnewscls.formats.source import NULL, Layout, Request, find_label_column, fold, is_review_sheet
from cnewscls.formats.streams import HEAD_BYTES, Block, Stream, Text, detect_encoding
from cnewscls.formats.tables import Splitter, filled, find_header, likely_header
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

SAMPLE_LINES = 1000
SAMPLE_ROWS = 200

_CONVERT = "Write its rows to Parquet, CSV or JSON Lines with the tool that made it"
_SAVE = "Save its text as a .txt file"
_OFFICE = rb"PK\x03\x04.{26}(?:\[Content_Types]|_rels/|docProps/|word/|ppt/)"
# The first bytes of each binary format; then its name; then the remedy, or None if it is read.
_SIGNATURES: list[tuple[bytes, str, str | None]] = [
    (rb"PAR1[\x15\x19]", "parquet", None),
    (rb"ORC[\x00-\x08\x0a-\x1f\x80-\xff].{0,300}[\x00-\x08]|ORC\x08", "orc", None),
    (rb"ARROW1\0|\xff{4}.{3}\0", "arrow", None),
    (_OFFICE + rb"(?!.*xl/).*(?:word|ppt)/|\{\\rtf", "a Word or PowerPoint document", _SAVE),
    (rb"\xd0\xcf\x11\xe0|PK\x03\x04.{26}(?:xl/|mimetype.{0,80}spreadsheet)|" + _OFFICE, "workbook", None),
    (rb"PK\x03\x04|PK\x05\x06", "zip", None),
    (
        rb".{257}ustar[ \0]|Rar!\x1a\x07|7z\xbc\xaf",
        "an archive of several files",
        "Unpack it, and pass the folder",
    ),
    (
        rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x82SNAPPY|\x89LZO|\x1f\x9d",
        "compressed with LZ4, Snappy, LZO or LZW",
        "Unpack it",
    ),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"SEQ[\x04-\x06]|RCF\x01", "a Hadoop SequenceFile or RCFile", _CONVERT),
    (rb"FEA1.*FEA1|FEA1\0", "a Feather file of version 1", _CONVERT),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb".{8}DUCK.\0", "a DuckDB database", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"\x93NUMPY|\x89HDF\r\n", "a NumPy or HDF5 file", _CONVERT),
    (rb"<stata_dta>|\$FL[23]@", "a Stata or SPSS file", _CONVERT),
    (rb".{3}\0\x07_id\0", "a BSON dump", "Convert it to JSON Lines with bsondump"),
    (rb"(?:[\x91-\x9f]|\xdc..|\xdd....)?[\x81-\x8f][\xa2-\xbf][a-z_]{2}", "a MessagePack file", _CONVERT),
    (rb"%PDF-", "a PDF document", _SAVE),
    (rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF.{4}WEBP", "an image", "Leave it out"),
    (rb"WARC/\d\.\d", "a web archive (WARC)", "Write its pages to Parquet or JSON Lines, as warcio can"),
    (rb"version https://git-lfs", "a Git LFS pointer, and not the data", "Run `git lfs pull`"),
]
_CONTROL = bytes([0, *range(4, 9), *range(14, 26)])  # Hive separates its fields with 1, 2 and 3

_HTML = (
    "html|head|title|meta|link|script|style|body|header|nav|main|article|section|div|center|blockquote|figure"
    "|h[1-6]|p|span|table|ul|ol|li|a|b|i|u|em|strong|font|img|br"
)
_ONE_A_FILE = "If each file is one page, pass --format documents --extract-article"
# The starts of text that has its own structure, which lines would cut through.
_TEXT_SIGNATURES = [
    (
        r"<(?:!doctype html|html|\?xml[^>]*>\s*<(?:!doctype )?html)(?![^\n]*</html>)",
        "a web page",
        _ONE_A_FILE,
    ),
    (
        rf"<\?xml(?![^\n]*</html>)|<(?!(?:{_HTML})\b)[a-z][^<>\n]{{0,500}}>[ \t\r]*(?:\n|<[a-z])",
        "XML",
        _CONVERT,
    ),
    (rf"(?:<(?:{_HTML})\b[^<>\n]*>[ \t]*)+\r?\n\s*<", "HTML over several lines", _ONE_A_FILE),
    (
        r"-- (?:MySQL|MariaDB|phpMyAdmin)|--\s+-- PostgreSQL|/\*\s*(?:Navicat|!\d{5})"
        r"|PRAGMA \w+=|BEGIN TRANSACTION;|(?:INSERT INTO|CREATE TABLE|DROP TABLE) ",
        "an SQL dump",
        "Load it, and export the table as CSV",
    ),
    (r"(?:---\s+)?- [a-z_]+: .*\n  [a-z_]+:", "YAML", _CONVERT),
    (r"\[?\{'[^'\n]*': ", "printed Python dictionaries", "Write each with json.dumps, one a line"),
    (r'"[^"\n]{0,40}\\u[0-9a-f]{4}\\u[^\n]*"\r?\n', "JSON strings", "Convert it with `jq -c '{text: .}'`"),
]
_JSON = re.compile(
    r'\s*(?:\{\s*"(?:[^"\\]|\\.)*"\s*:|\[\s*(?:\{\s*["}]|\[\s*["\d]|"(?:[^"\\]|\\.)*"\s*,\s*["\d]|\]\s*\Z))'
)
_JSON_OVER_LINES = re.compile(r"\s*(?:\[|\{\s*\n|[^\n]*[,[{][ \t\r]*\n[ \t])")

_SEPARATOR = re.compile(
    r"[-_!|#$%^&*@~:;=+,\t\x01-\x08\x1c-\x1f]{2,8}|[|^~\x01-\x08\x1c-\x1f]|[<[](?i:sep|tab)[]>]| {2,8}"
)
_PUNCTUATION = ",;| :#$@，：｜"  # these separate fields only if the model's labels stand between them
_USUAL_SEPARATOR = {"csv": ",", "tsv": "\t", "spark": ",", "hive": "\x01"}
_CODE = re.compile(r"[!-~]{1,300}|[-\d/:. ]+")  # an id, an address or a time
_LEFT_ESCAPE = re.compile(r'\\[nt"]')


def binary_format(stream: Stream, options: ReadOptions) -> str | None:
    """Gives parquet, orc, arrow, workbook or zip, or None for text. Other binary files are refused."""
    named = options.format or named_format(stream.name)
    for signature, name, remedy in _SIGNATURES:
        if re.match(signature, stream.head, re.DOTALL):
            if remedy is None:
                return "workbook" if name == "zip" and named == "xlsx" else name
            raise InputError(f"{stream.name} is {name}. {remedy}.")
    if named == "parquet":
        return named
    if named == "xlsx" and (options.format or not stream.head or _is_binary(stream.head, options)):
        return "workbook"
    if _is_binary(stream.head, options):
        raise InputError(
            f"{stream.name} holds binary data in an unknown format. {_CONVERT}. "
            "If it is UTF-16 text without a byte order mark, pass --encoding utf-16-le."
        )
    return None


def _is_binary(head: bytes, options: ReadOptions) -> bool:
    sample = head[:8192]
    controls = len(sample) - len(sample.translate(None, _CONTROL))
    if controls < max(4, len(sample) // 200) or "\n".encode(options.encoding or "utf-8") != b"\n":
        return False
    encoding = detect_encoding(head)
    return not encoding or (encoding != "utf_16" and controls > max(64, len(sample) // 10))


def text_layout(text: Text, request: Request) -> Layout:
    options = request.options
    given, named = options.format, named_format(text.name)
    declared = options.describes_table
    if given in ("lines", "labelled"):
        return _lines_layout(text, request)
    if given in ("json", "jsonl") or (
        not given and (named == "jsonl" or (_JSON.match(text.head) and not declared))
    ):
        return Layout("json" if given == "json" or _JSON_OVER_LINES.match(text.head) else "jsonl")

    samples = _samples(text, request, given or named)
    if declared and is_review_sheet((sheet := _Sample(text, request, Layout("table", ","))).header):
        return sheet.settled()  # the flags describe the data that it was drawn from
    if options.column_names:
        width = len(options.column_names)
        return max(samples, key=lambda sample: sample.share_with(width)).settled(options.column_names)
    is_table = declared or (given or named) in ("csv", "tsv", "xlsx")
    headed = [
        sample for sample in samples if sample.has_header and (is_table or sample.starts_a_table(named))
    ]
    if headed:
        return max(headed, key=lambda sample: filled(sample.header)).settled()
    if not given and not declared:
        _refuse_structure(text, request, named)
    if not is_table or (named == "tsv" and not given and not declared and _is_labelled_tsv(text, request)):
        if not _is_fasttext(text):
            _refuse_fields(text, request, samples)
        return _with_quoted_line_breaks(text, request, _lines_layout(text, request))
    regular = next((sample for sample in _by_likelihood(samples) if sample.columns), None)
    if regular and regular.starts_with_data:
        raise regular.refusal()
    # Reading will list this header's names, and ask for --text-column.
    return (regular or max(samples, key=lambda sample: filled(sample.header))).settled()


def holds_rows(stream: Stream, options: ReadOptions) -> bool:
    """Whether a file in a sub-folder is plainly more than one document."""
    try:
        if binary_format(stream, options):
            return True
    except InputError:  # it is refused when its turn comes
        return False
    text = Text(stream, options)
    hive = _most(["\x01" in line for line in _lines(text)])
    return looks_labelled(text) or _is_fasttext(text) or hive or bool(_JSON.match(text.head))


def looks_labelled(text: Text) -> bool:
    """Whether most lines are two fields, one of them short and recurring, the first line's included."""
    lines = _lines(text)
    pairs = [line.split("\t") for line in lines if line.count("\t") == 1]
    sides = ([tidy_label(pair[side][: 2 * MAX_LABEL_CHARS]) for pair in pairs] for side in (0, 1))
    return 2 * len(pairs) > len(lines) and any(
        0 < len(labels[0]) <= MAX_LABEL_CHARS and labels[0] in labels[1:] for labels in sides
    )


@dataclass
class _Sample:
    """The first rows of a file, as one layout would split them."""

    text: Text
    request: Request
    layout: Layout

    def split(self, layout: Layout, limit: int | None = None) -> tuple[list[list[str]], list[str]]:
        """The rows, and the faults that the splitting met."""
        head, faults = self.text.head, []
        whole = (
            head[: head.rfind("\n")] if len(self.text.stream.head) == HEAD_BYTES and "\n" in head else head
        )
        block = Block("\n".join([*whole.split("\n", SAMPLE_LINES)[:SAMPLE_LINES], ""]).encode(), 1)
        rows = Splitter([block], layout, lambda _, fault: faults.append(fault)).rows()
        return [cells for _, cells in islice(rows, limit)], faults

    @cached_property
    def rows(self) -> list[list[str]]:
        return self.split(self.layout, SAMPLE_ROWS)[0]

    @cached_property
    def _named_row(self) -> int | None:
        return find_header([[cell.strip(' "') for cell in cells] for cells in self.rows[:30]], self.request)

    @property
    def has_header(self) -> bool:
        return self._named_row is not None

    @property
    def header(self) -> list[str]:
        at = likely_header(self.rows) if self._named_row is None else self._named_row
        return self.rows[at] if self.rows else []

    def share_with(self, width: int) -> float:
        fitting = sum(len(cells) >= width and not filled(cells[width:]) for cells in self.rows)
        return fitting / max(len(self.rows), 1)

    def starts_a_table(self, named: str | None) -> bool:
        """For a file whose name does not say that it is a table: several short names, and rows that fit."""
        header = self.header
        if len(header) < 2 or any(len(cell) > 40 or cell.strip() in self.request.labels for cell in header):
            return False
        usual = self.layout.separator == "\t" or (self.layout.separator == "," and not named)
        return (usual and self._named_row == 0) or self.share_with(len(header)) > 0.5

    @cached_property
    def columns(self) -> list[list[str]]:
        """Those that hold something, if most rows have the same number of them, and that is several."""
        rows = self.rows
        width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
        if count <= (0.8 if self.may_be_prose else 0.5) * len(rows):
            return []
        columns = zip(
            *([cell.strip() for cell in cells] for cells in rows if len(cells) == width), strict=True
        )
        used = [list(column) for column in columns if 2 * sum(map(bool, column)) > len(column)]
        return used if len(used) > 1 else []

    @property
    def may_be_prose(self) -> bool:
        return self.layout.separator.strip(" ") in (",", ";", "")

    def holds_labels(self, column: list[str]) -> bool:
        return _most([tidy_label(cell[:MAX_LABEL_CHARS]) in self.request.labels for cell in column])

    def recurs(self, column: list[str]) -> bool:
        different = len(set(map(tuple, self.rows)))
        short = _most([len(cell) <= (6 if self.may_be_prose else 20) for cell in column])
        values = len(set(column))  # prose may well start or end each line with the same words
        return self.holds_labels(column) or (
            short and (2 if self.may_be_prose else 1) <= values <= different / 2
        )

    @cached_property
    def fields(self) -> list[int]:
        """Which of the columns hold labels, ids or the like, and not prose."""
        return [
            at
            for at, column in enumerate(self.columns)
            if self.recurs(column) or _most([bool(_CODE.fullmatch(cell)) for cell in column])
        ]

    @property
    def starts_with_data(self) -> bool:
        return any(
            column[0] in column[1:] or column[0] in self.request.labels or column[0].isdigit()
            for column in self.columns
        ) and not find_label_column(self.rows[0], self.request.options.label_columns)

    def refusal(self) -> InputError:
        separator, width = self.layout.separator, Counter(map(len, self.rows)).most_common(1)[0][0]
        shown = separator.encode("unicode_escape").decode() if separator.isascii() else separator
        alias = " (Hive's \\001)" * (separator == "\x01")
        first = next(cells for cells in self.rows if len(cells) == width)
        cells = ", ".join(repr(cell[:12]) for cell in first[:8]) + ", ..." * (width > 8)
        return InputError(
            f"{self.text.name} is a table of {width} fields, and no header names its text: {cells}. Pass "
            f"--separator '{shown}'{alias} with --column-names, calling the text `text` and any label "
            f"`label`; or with --text-column, if that row is a header.{_or_lines(self.request)}"
        )

    def warn(self) -> None:
        self.request.warn(f"{self.refusal()} Without a flag, each line is read as one text.")

    def settled(self, columns: tuple[str, ...] = ()) -> Layout:
        """The layout with its width, and with the escapes under which the fewest rows are faulty."""
        header, text = self.header, self.text
        spaced = not columns and len(header) > 1 and all(name.startswith(" ") for name in header[1:] if name)
        layout = replace(self.layout, columns=columns, width=len(columns or header), spaced=spaced)
        if "\\" not in text.head or layout.dialect not in ("", "hive"):
            return layout
        others = [replace(layout, dialect=dialect) for dialect in ("spark", "mysql")]
        best = min([layout, *others], key=self._faults)
        if best is layout and _has_escapes(text.head):
            if NULL not in (cell for cells in self.rows for cell in cells):
                _warn_of_escapes(text, self.request)
                return layout
            best = others[-1]
        if best is not layout:
            log.info("%s has backslash escapes: reading it as --dialect %s.", text.name, best.dialect)
        return best

    def _faults(self, layout: Layout) -> int:
        rows, faults = self.split(layout)
        # A dialect without quotes is no better for finding none astray.
        strays = (
            self.split(replace(layout, dialect=self.layout.dialect))[1].count("stray quote")
            if not layout.quoted
            else 0
        )
        return len(faults) + strays + sum(len(cells) != layout.width for cells in rows)


def _samples(text: Text, request: Request, format: str | None) -> list[_Sample]:
    """One for each separator that the file may have. The first wins where several fit."""
    options = request.options
    separators = [options.separator] if options.separator else []
    if not separators:
        usual = _USUAL_SEPARATOR.get(format or "") or _USUAL_SEPARATOR.get(options.dialect or "", "\t")
        found = Counter(run for line in _lines(text)[:10] for run in _SEPARATOR.findall(line[:10_000]))
        others = ["\t", ",", ";", *(run for run, _ in found.most_common(5))]
        separators = [usual, *(separator for separator in others if separator in text.head)]
    return [
        _Sample(text, request, Layout("table", one, options.dialect or ("hive" if one == "\x01" else "")))
        for one in dict.fromkeys(separators)
    ]


def _by_likelihood(samples: list[_Sample]) -> list[_Sample]:
    """A tab first; then what prose does not hold, by how much of a line it takes up; then the comma."""

    def rank(sample: _Sample) -> tuple[bool, bool, int]:
        separator = sample.layout.separator
        return separator != "\t", sample.may_be_prose, -len(separator) * (len(sample.columns) - 1)

    return sorted(samples, key=rank)


def _or_lines(request: Request) -> str:
    """The way out of a refusal. For labelled data it would give a wrong model, so it is not offered."""
    return "" if request.needs_labels else " If each line is one text after all, pass --format lines."


def _refuse_structure(text: Text, request: Request, named: str | None) -> None:
    start = text.head.lstrip()
    for signature, name, remedy in _TEXT_SIGNATURES:
        if re.match(signature, start, re.IGNORECASE):
            if named == "xlsx":
                remedy = "Open it in a spreadsheet program, and save it as .xlsx or .csv"
            raise InputError(
                f"{text.name} is {name}, not a table or one document a line. {remedy}.{_or_lines(request)}"
            )
    if named == "xlsx" and start.startswith("<"):
        raise InputError(f"{text.name} is HTML. Open it in a spreadsheet program, and save it as .xlsx.")


def _refuse_fields(text: Text, request: Request, samples: list[_Sample]) -> None:
    """Read as a line, a table's row would give the model its gold label, or make a class of each id."""
    lines = _lines(text)
    continued = [after for line, after in pairwise(lines) if line.rstrip("\r").endswith("\\")]
    if continued and "\t" in lines[0] and _most(["\t" not in line for line in continued]):
        raise InputError(
            f"{text.name} has line breaks that a backslash escapes, as in a database's dump. Pass --dialect "
            f"mysql, and name its columns with --column-names.{_or_lines(request)}"
        )
    if _most(["\t" in line.strip() for line in lines]):
        _refuse_tabbed_fields(next(sample for sample in samples if sample.layout.separator == "\t"))
    else:
        _refuse_other_fields(text, request, samples)
    if _has_escapes(text.head):
        _warn_of_escapes(text, request)


def _refuse_tabbed_fields(sample: _Sample) -> None:
    text, request, fields = sample.text, sample.request, sample.fields
    if sample.columns and _is_more_than_label_and_text(sample, fields):
        raise sample.refusal()
    if fields and not (request.needs_labels or looks_labelled(text) or _known_side(text, request)):
        sample.warn()


def _refuse_other_fields(text: Text, request: Request, samples: list[_Sample]) -> None:
    for sample in _by_likelihood(samples):
        columns, control = sample.columns, min(sample.layout.separator) < " "
        # English and markup are full of punctuation, with short ASCII pieces between.
        if not columns or (
            not control and (text.head.isascii() or _most(list(map(_has_markup, columns[0]))))
        ):
            continue
        certain = len(columns) > 2 or request.needs_labels or any(map(sample.holds_labels, columns))
        if control or (sample.fields and certain):
            raise sample.refusal()
        if sample.fields:
            sample.warn()
            return
    lines = _lines(text)[:SAMPLE_ROWS]
    for separator in _PUNCTUATION if request.labels else "":
        sample = _Sample(text, request, Layout("table", separator))
        sample.rows = [line.rstrip().split(separator) for line in lines]
        for at in (0, 1, 2, -1):
            if sample.holds_labels([cells[at] if len(cells) > max(at, 1) else "" for cells in sample.rows]):
                raise sample.refusal()


def _is_more_than_label_and_text(sample: _Sample, fields: list[int]) -> bool:
    """A text may hold tabs, so several fields are fine where only the first or the last is not prose."""
    columns, request = sample.columns, sample.request
    first = sample.rows[0]
    if find_label_column(first, request.options.label_columns) or {"title", "标题"} & set(map(fold, first)):
        return True  # that is a header
    if len(columns) == 2:
        numbers = [column for column in columns if all(map(str.isdigit, column))]
        return request.needs_labels and any(
            len(set(column)) == len(column) >= 20 and not sample.holds_labels(column) for column in numbers
        )
    if fields not in ([0], [len(columns) - 1]):
        return bool(fields)
    if request.needs_labels:
        return not sample.recurs(columns[fields[0]]) and len(sample.rows) >= 10
    return not _known_side(sample.text, request)


def _has_markup(cell: str) -> bool:
    return "<" in cell or "&" in cell


def _has_escapes(head: str) -> bool:
    """Whether every backslash could be an escape, and some stand for a line break, a tab or a quote."""
    rest = head.replace("\\\\", "")
    return bool(_LEFT_ESCAPE.search(rest)) and not re.search(r'\\[^Nnrt0"\'\n]', rest)


def _warn_of_escapes(text: Text, request: Request) -> None:
    request.warn(
        f'{text.name} holds \\n, \\t or \\", which are read as they stand. If they are escapes, pass '
        "--dialect mysql, with --column-names if there is no header."
    )


def _most(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _lines(text: Text) -> list[str]:
    return [line for line in text.head.split("\n", SAMPLE_LINES)[:SAMPLE_LINES] if line.strip()]


def _is_fasttext(text: Text) -> bool:
    return _most([FASTTEXT_PREFIX in line for line in _lines(text)])


def _is_labelled_tsv(text: Text, request: Request) -> bool:
    wanted = request.needs_labels or bool(request.labels and _known_side(text, request))
    return wanted and not request.options.text_columns and looks_labelled(text)


def _lines_layout(text: Text, request: Request) -> Layout:
    if request.options.format == "lines" and not request.needs_labels:
        return Layout("lines")
    found = "fasttext" if _is_fasttext(text) else _known_side(text, request)
    if request.needs_labels or request.options.format == "labelled":
        return Layout(found or _likely_side(_lines(text)))
    if found:
        log.info("%s holds labels: reading it as label and text. --format lines overrides that.", text.name)
    elif looks_labelled(text):
        request.warn(f"{text.name} seems to hold labels, but not the model's. If so, pass --format labelled.")
    return Layout(found or "lines")


def _with_quoted_line_breaks(text: Text, request: Request, layout: Layout) -> Layout:
    """A spreadsheet or pandas writes a label and a text of several lines as a table's row."""
    columns = {"label first": ("label", "text"), "label last": ("text", "label")}.get(layout.format)
    if not columns or '"' not in text.head:
        return layout
    table = Layout("table", "\t", columns=columns, width=2)
    rows = _Sample(text, request, table).split(table)[0][:-1]  # the last may be cut off
    broken = any("\n" in cell for cells in rows for cell in cells)
    return table if broken and all(len(cells) == 2 for cells in rows) else layout


def _sides(lines: list[str]) -> tuple[list[str], list[str]]:
    tabbed = [line.rstrip() for line in lines if "\t" in line.rstrip()]
    firsts, lasts = (
        [line.partition("\t")[0] for line in tabbed],
        [line.rpartition("\t")[2] for line in tabbed],
    )
    return list(map(tidy_label, firsts)), list(map(tidy_label, lasts))


def _known_side(text: Text, request: Request) -> str | None:
    """The side of the tab on which most lines have one of the model's own labels, or its number."""
    lines, known = _lines(text), set(request.labels)
    firsts, lasts = _sides(lines) if known else ([], [])
    if not firsts or 2 * len(firsts) < len(lines):
        return None
    if known.isdisjoint(firsts + lasts):
        classes = read_class_list(text.stream, request.options)
        known = {number for number, name in classes.items() if name in known}
    first, last = (sum(_is_known(label, known) for label in side) for side in (firsts, lasts))
    if 2 * max(first, last) < len(firsts):
        return None
    return "label first" if first >= last else "label last"


def _is_known(label: str, known: set[str]) -> bool:
    return label in known or (len(label) < 1000 and all(part in known for part in re.split("[|,#;]", label)))


def _likely_side(lines: list[str]) -> str:
    """Labels are shorter than texts, and recur."""
    firsts, lasts = _sides(lines)
    shorter = sum(map(len, lasts)) < sum(map(len, firsts))
    recurring = len(set(lasts)) < len(set(firsts)) or all(label.isdigit() for label in lasts)
    return "label last" if shorter and recurring else "label first"
