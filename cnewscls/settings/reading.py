"""What settles an ambiguous input file."""

from dataclasses import dataclass

from cnewscls.errors import UsageError
from cnewscls.settings.fields import Settings, setting

INPUT_FORMATS = ("parquet", "csv", "tsv", "jsonl", "xlsx", "lines", "labelled", "folders", "documents")
OUTPUT_FORMATS = ("parquet", "csv", "tsv", "jsonl")


@dataclass(frozen=True)
class ReadOptions(Settings):
    ALWAYS_STORED = "format text_columns label_column sheet encoding encoding_errors class_list skip_bad_rows"

    format: str | None = setting(None, "The input's format, if its name misleads.", choices=INPUT_FORMATS)
    text_columns: tuple[str, ...] = setting(
        (), "The column with the text. Repeat it to join several.", flag="--text-column", metavar="NAME"
    )
    label_column: str | None = setting(None, "The column with the label.", metavar="NAME")
    sheet: str | None = setting(None, "The workbook's sheet, by name or number.", metavar="NAME")
    encoding: str | None = setting(None, "Needed unless it is UTF-8, GBK or UTF-16.", metavar="NAME")
    encoding_errors: str = setting("strict", "What to do at damaged bytes.", choices=("strict", "replace"))
    class_list: str | None = setting(
        None, "Names for numbered labels, one a line. A class.txt beside the data is found.", metavar="FILE"
    )
    skip_bad_rows: bool = setting(False, "Leave out rows that cannot be read, and list them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {self.encoding} is unknown. Try utf-8, gb18030 or big5.") from None
