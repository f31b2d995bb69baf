"""How text is cut into words."""

from dataclasses import dataclass

from cnewscls.errors import UsageError
from cnewscls.settings.fields import Settings, setting

SEGMENTERS = ("pkuseg", "char", "whitespace")


@dataclass(frozen=True)
class SegmenterOptions(Settings):
    segmenter: str = setting("pkuseg", "How to cut text into words.", choices=SEGMENTERS)
    pkuseg_model: str | None = setting(None, "A pkuseg model other than its default.", metavar="DIR")
    user_dict: str | None = setting(None, "Words that pkuseg must keep whole, one a line.", metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.segmenter != "pkuseg" and (self.pkuseg_model or self.user_dict):
            raise UsageError("--pkuseg-model and --user-dict need --segmenter pkuseg.")
