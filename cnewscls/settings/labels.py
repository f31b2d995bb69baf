"""How a file's labels are read."""

from dataclasses import dataclass
from typing import Any

from cnewscls.errors import UsageError
from cnewscls.settings.fields import Settings, setting


def label_from_setting() -> Any:
    help = "Each file of a folder, or each sheet of a workbook, is one class, and its name is the label."
    return setting(None, help, choices=("file", "sheet"))


@dataclass(frozen=True)
class LabelOptions(Settings):
    """How a file's labels are read. A model remembers all but `label_from`."""

    multi_label: bool = setting(False, "A row may have any number of labels.")
    label_separator: str = setting("|", "What stands between a row's labels.", metavar="TEXT")
    level_separator: str | None = setting(
        None, "Labels have two levels, with this between them, as in 财经-股票.", metavar="TEXT"
    )
    sublabel_column: str | None = setting(None, "The column with the labels' second level.", metavar="NAME")
    label_from: str | None = label_from_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in (self.label_separator, self.level_separator):
            raise UsageError("--label-separator and --level-separator cannot be empty.")
        if self.label_separator != "|" and not self.multi_label:
            raise UsageError("--label-separator needs --multi-label.")
        if self.multi_label and self.levels == self.label_separator:
            raise UsageError("--label-separator and --level-separator must differ.")

    @property
    def levels(self) -> str | None:
        """What stands between a label's two levels, if it has two."""
        return self.level_separator or ("-" if self.sublabel_column else None)
