"""Text that has a meaning of its own in a spreadsheet: formulas and error values."""

import re

# A spreadsheet runs text that begins with one of = @ + -, unless the text is a signed number.
FORMULA = re.compile(r"\s*([=@]|[+-](?![\d.,]*([eE][+-]?\d+)?$)).+", re.DOTALL)
# Error values are translated, as #VALUE! is to #WERT!. Only the forms of #N/A end in no mark.
ERROR = re.compile(r"#(N/[ABD]|NV|Н/Д|[¡¿]?\w[\w/]*[!?])")
NUMBERED_ERROR = re.compile(r"Err:\d{3}")  # LibreOffice writes these.


def guarded(text: str) -> str:
    """The text after an apostrophe, if a spreadsheet would otherwise run it."""
    return f"'{text}" if FORMULA.fullmatch(text) else text


def unguarded(text: str) -> str:
    """The inverse of `guarded`."""
    return text[1:] if text.startswith("'") and FORMULA.fullmatch(text[1:]) else text


def is_error(text: str) -> bool:
    """Whether this is what a failed formula leaves in its cell, such as #N/A or #DIV/0!."""
    return bool((text.isupper() and ERROR.fullmatch(text)) or NUMBERED_ERROR.fullmatch(text))
