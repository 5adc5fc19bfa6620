"""The settings that say how to read a data set, and how names and texts are compared."""

import re
import unicodedata
from collections.abc import Container
from typing import NamedTuple

from flwr_split.errors import ConfigError

_BETWEEN_WORDS = re.compile(r"[\s_-]+")
_ZERO_FRACTION = re.compile(r"^(-?\d+)[.,]00?$")
_PERSON = "patient|patienten|paciente|paziente|subject|subj|participant|proband|person"
_NUMBER = r"(id|identifier|no|nr|num|number|nummer|code|key|uid)\.?|#"
_PATIENT = re.compile(  # "PT" alone is the prothrombin time. REDCap's record is a patient.
    rf"{_PERSON}|({_PERSON}|pat|pt|medicalrecord|record|nhs)\.?({_NUMBER})|id\.?({_PERSON})"
    r"|id|mrn|pid|rid|eid|seqn|usubjid"
)
_CASE = re.compile(
    rf"(case|fall|study|hospital|chart|encounter|admission|hadm|stay|accession|insurance)\.?"
    rf"({_NUMBER})|({_PERSON}|full)?\.?name|accession|ssn|email"
)
_IDENTIFIER = re.compile(
    rf"{_PATIENT.pattern}|{_CASE.pattern}|(visit|series|sample|scan|image|row|phone)\.?({_NUMBER})"
    r"|(first|last|sur|given|family|vor|nach)\.?name|index|indexlevel\d+|unnamed:\d+|no\.|nr\.?|#"
    r"|phone|address|dob|birthdate|dateofbirth|geburtsdatum"
)
_ENDS_IN_ID = re.compile(r"(?i:(.*[\s_.-])?(id|uid|uuid))|.*[a-z](ID|Id|UID)")


class Reading(NamedTuple):
    """How to read a data set. All fields but the last two are keys of the run config."""

    target: str = ""
    task: str = "auto"
    classes: str = ""
    group: str = ""
    ignore: str = ""
    keep: str = ""
    categorical: str = ""
    decimal: str = ""
    size: str = ""
    window: str = ""
    bounds: str = ""
    categories: str = ""
    dp_epsilon: float | str = ""
    evaluate_on: str = "test"
    one_of_several: bool = False  # Then `ignore` may name columns that only other sites have.
    cache: str = ""  # A folder in which resized images outlast the process.

    def choose_held_out(self, source: str, available: Container[str | None]) -> str | None:
        """Return "test" or "val", or None if the data has neither."""
        if self.evaluate_on == "val" and "val" not in available:
            raise ConfigError(f'{source} has no validation split: remove evaluate-on="val".')
        return next((name for name in (self.evaluate_on, "val") if name in available), None)


def listed(setting: str) -> list[str]:
    """Return the items of a setting such as "age, sex"."""
    return [item.strip() for item in setting.split(",") if item.strip()]


def fold(text: str) -> str:
    """Return a category or a label in the form in which it is compared."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _ZERO_FRACTION.sub(r"\1", text.removesuffix("."))


def name_of(title: str) -> str:
    """Return a column's title as it is shown and saved: "Body Weight" is "body_weight"."""
    return _BETWEEN_WORDS.sub("_", unicodedata.normalize("NFKC", title).casefold().strip())


def key_of(title: str) -> str:
    """Return a column's title in the form in which it is compared."""
    return name_of(title).replace("_", "")


def is_identifier(title: str) -> bool:
    """Whether a column's title says that it names a person or a record."""
    return bool(_IDENTIFIER.fullmatch(key_of(title)) or _ENDS_IN_ID.fullmatch(title.strip()))


def names_a_patient(key: str) -> bool:
    """Whether a column's key says that it names the patient."""
    return bool(_PATIENT.fullmatch(key))


def names_a_case(key: str) -> bool:
    """Whether a column's key says that its rows with one value are likely to be one patient's."""
    return bool(_CASE.fullmatch(key)) and key not in ("hospitalid", "hospitalcode")


def split_of(name: str) -> str | None:
    """Return "train", "val" or "test" for a folder or a cell that means one of them."""
    names = {"training": "train", "validation": "val", "valid": "val", "testing": "test"}
    name = names.get(fold(name), fold(name))
    return name if name in names.values() else None
