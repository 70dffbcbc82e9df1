"""Numbers and truths as people and spreadsheets write them."""

import re

from tuner._core.errors import InputError

_TRUTHS = {
    **dict.fromkeys(("true", "1", "t", "y", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "f", "n", "no", "off", "none"), False),
}


def digits(cell: str) -> str:
    """Spreadsheets write 4096.0 and 4 096. They also write 4.000, which could be 4 or 4000, so that is left to fail."""
    if cell.isdigit():
        return cell
    if re.fullmatch(r"\d{1,3}([ \xa0\u202f'_]\d{3})+", cell):
        cell = re.sub(r"\D", "", cell)
    # 1.024E+03 keeps every digit; 1.43E+04 has lost some.
    if (exact := re.fullmatch(r"(\d)[.,](\d+)[eE]\+?(\d{1,2})", cell)) and len(exact[2]) == int(exact[3]):
        cell = exact[1] + exact[2]
    return re.sub(r"(?<=\d)[.,]00?$", "", cell)


def parse_calls(cell: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", count := digits(cell)):
        raise InputError(f"The count is {count[:40]!r}, which is not a number of calls. Write digits only.")
    return int(count)


def parse_truth(name: str, cell: str) -> bool:
    if (truth := _TRUTHS.get(digits(cell).lower())) is None:
        raise InputError(f"{name} is {cell[:40].lower()!r}. Write true or false.")
    return truth
