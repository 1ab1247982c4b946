"""What every form goes through, since any may be sent twice, late or signed out.

A view that has acted redirects, and says what it did in Django's messages. That is all it need do.
One that reads its answer from the record, and so may be run again, can return a page with `has_acted` instead.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Any

from django.contrib import messages
from django.contrib.messages.storage.base import Message
from django.contrib.messages.storage.cookie import MessageDecoder, MessageEncoder
from django.core.exceptions import BadRequest, PermissionDenied
from django.db import IntegrityError, connections, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.middleware.csrf import CsrfViewMiddleware
from django.utils import timezone
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _
from django.views.decorators.csrf import csrf_exempt, requires_csrf_token

from agentflow.display.values import moment
from agentflow.inbox import reading, unsent
from agentflow.models.base import alias
from agentflow.models.receipt import Receipt

View = Callable[..., HttpResponse]
PATIENCE = timedelta(seconds=20)
"""How long after a form's arrival a repeat waits to learn what became of it."""
_POLL = 0.05
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def guarded(view: View, admits: Callable[[HttpRequest], bool], login_url: Callable[[HttpRequest], str]) -> View:
    """Hands back what was typed where the view, or the CSRF check, would refuse it bare. The rest it sends `once`."""
    acting = once(view)

    @wraps(view)
    def checked(request: HttpRequest, *arguments: Any, **named: Any) -> HttpResponse:
        if _is_a_probe(request):
            return HttpResponse(status=204)
        refusal = CsrfViewMiddleware(view).process_view(request, acting, arguments, named)
        if request.method != "POST" or not _is_from_our_page(request):
            return refusal or (acting if admits(request) else view)(request, *arguments, **named)
        if not admits(request):
            why = "no_access" if request.user.is_authenticated else "signed_out"
        elif refusal:
            why = "new_session"
        else:
            try:
                return acting(request, *arguments, **named)
            except (PermissionDenied, Http404):
                why = "no_access"
        if earlier := Receipt.objects.filter(pk=_key(request)).first():
            why = "done" if earlier.is_done else "unknown"
        page = requires_csrf_token(unsent.page)(request, why, login_url(request))
        for connection in connections.all(initialized_only=True):  # as the refusal would have, had it been raised
            if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
                connection.set_rollback(True)
        return page

    checked.login_required = False  # type: ignore[attr-defined]  # LoginRequiredMiddleware would drop what was typed
    return csrf_exempt(checked)  # only from the middleware's check, since it is made above


def once(view: View) -> View:
    """A repeat waits for the first sending to end. If that acted, the repeat gets its answer, and else its turn."""

    @wraps(view)
    def acting(request: HttpRequest, *arguments: Any, **named: Any) -> HttpResponse:
        if _is_a_probe(request):
            return HttpResponse(status=204)
        if request.method != "POST" or not unsent.drawn(request):
            return view(request, *arguments, **named)
        key = _key(request)
        if earlier := _take_turn(key, str(request.user.pk)):
            if earlier.is_done and not earlier.location and earlier.sender == str(request.user.pk):
                return view(request, *arguments, **named)
            return _as_before(request, earlier)
        mine, already = Receipt.objects.filter(pk=key), len(_unread(request))
        try:
            with reading.in_zone_shown(request):
                response = view(request, *arguments, **named)
        except (BadRequest, PermissionDenied, Http404):
            mine.delete()  # after any other error nobody knows what was done, so the receipt stays
            raise
        said = _unread(request)[already:]
        is_refused = bool(said) and all(one.level >= messages.WARNING for one in said)
        if isinstance(response, HttpResponseRedirect) and not is_refused:
            path, mark, _query = response.url.partition("?")
            about = _ID.search(f"{request.path} {path}")  # what it was posted to, or else what it made
            text = json.dumps(said, cls=MessageEncoder)
            mine.update(is_done=True, location=path + mark, said=text, about=about and about[0])
        elif getattr(response, "has_acted", False):
            mine.update(is_done=True)
        else:
            mine.delete()
        return response

    return acting


def _is_a_probe(request: HttpRequest) -> bool:
    """forms.js asks whether we can be reached, before it lets the browser leave a page with text on it."""
    return request.method == "HEAD" and "X-Agentflow-Probe" in request.headers


def _is_from_our_page(request: HttpRequest) -> bool:
    """Another site's form must never be offered for sending again, with a good token."""
    headers, origin = request.headers, f"{request.scheme}://{request.get_host()}"
    return headers.get("Sec-Fetch-Site") == "same-origin" or headers.get("Origin") == origin


def _key(request: HttpRequest) -> str:
    files = []
    for name, upload in unsent.uploads(request):
        digest = hashlib.sha256()
        for chunk in upload.chunks():
            digest.update(chunk)
        upload.seek(0)
        files.append((name, upload.name, digest.hexdigest()))
    typed = sorted((name, text) for name, text in unsent.posted(request) if text)
    sent = [request.get_full_path(), unsent.drawn(request), typed, sorted(files)]
    # Keyed, or a short secret could be guessed from it.
    return salted_hmac("agentflow.receipt", ascii(sent), algorithm="sha256").hexdigest()


def _take_turn(key: str, sender: str) -> Receipt | None:
    """None if this request is to act. Else the receipt of the one that did, or that has not ended in time."""
    fresh = Receipt(key=key, sender=sender)
    while timezone.now() < fresh.created_at + PATIENCE:
        earlier = Receipt.objects.filter(pk=key).first()
        if earlier is None:
            # Under ATOMIC_REQUESTS the other's row is not seen yet, and this waits for its transaction.
            with suppress(IntegrityError), transaction.atomic(using=alias()):
                fresh.save(force_insert=True, using=alias())
                return None
        elif earlier.is_done or timezone.now() > earlier.created_at + PATIENCE:
            return earlier
        time.sleep(_POLL)
    return fresh


def _as_before(request: HttpRequest, earlier: Receipt) -> HttpResponse:
    if not earlier.is_done or earlier.sender != str(request.user.pk):
        return unsent.page(request, "done" if earlier.is_done else "unknown")
    if request.user.is_authenticated:  # a guest has no session, and their page is drawn from the record
        said = json.loads(earlier.said or "[]", cls=MessageDecoder)
        text = _("That form was sent more than once. It was acted on once, on %s.") % moment(earlier.created_at)
        unread = _unread(request)  # the first answer's cookie may have arrived after all
        for one in (*said, Message(messages.INFO, text)):
            if one not in unread:
                messages.add_message(request, one.level, one.message, one.extra_tags or "", fail_silently=True)
    query = request.get_full_path().partition("?")[2]  # our views pass on their own query, or none
    return HttpResponseRedirect(earlier.location + (query if earlier.location.endswith("?") else ""))


def _unread(request: HttpRequest) -> list[Message]:
    storage: Any = messages.get_messages(request)
    if not storage:
        return []
    was_used, found = storage.used, list(storage)
    storage.used = was_used
    for one in found:  # the storage translates only those that nobody has looked at
        one.message = str(one.message)
    return found
