"""Settings of a host whose every choice works against the API."""

import os

from tests import settings as base
from tests.settings import *  # noqa: F403

MIDDLEWARE = ["django.middleware.gzip.GZipMiddleware", *base.MIDDLEWARE]
DATABASES = {"default": {**base.DATABASES["default"], "ATOMIC_REQUESTS": True}}
if os.environ.get("TEST_SERVER") == "uvicorn":  # as Django's manual asks of ASGI
    DATABASES["default"]["CONN_MAX_AGE"] = 0

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.BasicAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAdminUser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.StaticHTMLRenderer"],
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.FormParser"],
    "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.LimitOffsetPagination",
    "DEFAULT_VERSIONING_CLASS": "rest_framework.versioning.QueryParameterVersioning",
    "ALLOWED_VERSIONS": ["v9"],
    "EXCEPTION_HANDLER": "builtins.print",
    "UNAUTHENTICATED_USER": None,
    "PAGE_SIZE": 1,
    "DATETIME_FORMAT": "%H",
    "COERCE_DECIMAL_TO_STRING": False,
    "STRICT_JSON": False,
}
LOGGING = {**base.LOGGING, "root": {"handlers": ["console"], "level": "ERROR"}}
