"""The widget that takes files, and keeps them while its form comes back with errors."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django import forms
from django.core import signing
from django.core.exceptions import ValidationError
from django.forms.utils import flatatt
from django.template.defaultfilters import filesizeformat
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from agentflow.errors import InvalidState
from agentflow.graph.file import File, path_of, storage

_RECEIPT, _RECEIPT_LASTS = "agentflow.upload", timedelta(days=1)


@dataclass(frozen=True)
class Picked:
    """What an `Uploader` sends."""

    uploads: list[Any]
    kept: list[str]
    removed: set[str]
    text: str | None


class Uploader(forms.Widget):
    """A browser forgets a chosen file when a form comes back. So each is set aside, and returns as a signed receipt."""

    needs_multipart_form = True

    def __init__(self, removable: dict[str, File], text_area: forms.Widget | None, *, many: bool) -> None:
        super().__init__()
        self.removable, self.text_area, self._many = removable, text_area, many
        self.chosen: list[File] = []

    def value_from_datadict(self, data: Any, files: Any, name: str) -> Picked:
        removed = set(data.getlist(f"{name}-remove"))
        return Picked(files.getlist(self._input(name)), data.getlist(f"{name}-kept"), removed, data.get(name))

    def _input(self, name: str) -> str:
        """A browser sends an unused file input as empty text, which would hide the text area's."""
        return f"{name}-files" if self.text_area else name

    def receive(self, picked: Picked) -> list[File]:
        """Keeps the good files, even if it raises for others."""
        self.chosen, faults = [], []
        for receipt in picked.kept:
            try:
                file = File._described(signing.loads(receipt, salt=_RECEIPT, max_age=_RECEIPT_LASTS))
            except signing.BadSignature:
                file = None
            if file and storage().exists(path_of(file._id)):
                self.chosen.append(file)
            else:
                faults.append(_("A file that you chose earlier is no longer here. Choose it again."))
        for upload in picked.uploads:
            try:
                self.chosen.append(File(upload)._set_aside())
            except InvalidState as error:
                faults.append(str(error))
        if faults:
            raise ValidationError(faults)
        return self.chosen

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        picked = value if isinstance(value, Picked) else Picked([], [], set(), value)
        boxes = [
            (f"{name}-remove", id, " checked" if id in picked.removed else "", _("Remove %s") % _named(file))
            for id, file in self.removable.items()
        ]
        for file in self.chosen:
            receipt = signing.dumps(file._plain, salt=_RECEIPT)
            boxes.append((f"{name}-kept", receipt, " checked", _("Use %s, which you chose") % _named(file)))
        box = '<label class="af-check af-file-choice"><input type="checkbox" name="{}" value="{}"{}> {}</label>'
        text = self.text_area.render(name, picked.text, attrs, renderer) if self.text_area else ""
        own = {"aria-label": _("Files")} if self.text_area else attrs or {}
        chooser = format_html(
            '<input type="file"{}>', flatatt({**own, "name": self._input(name), "multiple": self._many})
        )
        return format_html("{}{}{}", text, format_html_join("", box, boxes), chooser)


def _named(file: File) -> str:
    return f"{file.name} ({filesizeformat(file.size)})"
