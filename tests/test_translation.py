"""The German catalogue covers the inbox and its mail. After a failure here, run scripts/translations.py."""

import gettext
import io
import re
import shutil

import pytest
from django.utils import translation

from scripts import translations
from tests.conftest import missing

CATALOGUE = translations.ROOT / translations.CATALOGUE


@pytest.fixture(autouse=True)
def needs_gettext():
    if not shutil.which("msgfmt"):
        missing("gettext")


def test_every_message_has_a_translation(tmp_path):
    assert translations.untranslated(translations.merged(tmp_path)) == ""


def test_no_message_is_in_an_f_string_where_gettext_may_not_look():
    sources = [path for pattern in translations.TRANSLATED for path in translations.ROOT.glob(pattern)]
    assert [path.name for path in sources if re.search(r"\{_\(", path.read_text())] == []


def test_the_compiled_catalogue_is_current():
    """By its messages, since versions of gettext write different bytes."""
    shipped, fresh = CATALOGUE.with_suffix(".mo").read_bytes(), translations.compiled(CATALOGUE)
    one, other = (gettext.GNUTranslations(io.BytesIO(data))._catalog | {"": ""} for data in (shipped, fresh))
    assert one == other and one["Approve"] == "Genehmigen"


def test_no_catalogue_of_djangos_translates_a_message_otherwise():
    """The admin's comes first in most projects. A message that clashes with it needs a context."""
    ours = gettext.GNUTranslations(io.BytesIO(CATALOGUE.with_suffix(".mo").read_bytes()))._catalog
    with translation.override("de"):
        assert [key for key in ours if key and isinstance(key, str) and translation.gettext(key) != ours[key]] == []
