"""Settings of the demo project. They suit a laptop: DEBUG is on and the default secrets are public."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from project.database import database_from_url

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = os.environ.get("SECRET_KEY", "django-insecure-agentflow-demo")
DEBUG = True
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_q",
    "rest_framework",
    "agentflow",
    "project.demo",
    "project.shop",
    "project.content",
    "project.payments",
    "project.purchases",
]

MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]

ROOT_URLCONF = "project.urls"
WSGI_APPLICATION = "project.wsgi.application"

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        # Only a clone without symbolic links needs this: an installed agentflow brings its own templates.
        "DIRS": [BASE_DIR / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ],
        },
    },
]

DATABASE_URL = os.environ.get("DATABASE_URL", "").strip() or f"sqlite:///{BASE_DIR / 'demo.sqlite3'}"
DATABASES = {"default": database_from_url(DATABASE_URL)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

TIME_ZONE = "UTC"
STATIC_URL = "static/"
EMAIL_BACKEND = "project.demo.mail.EmailBackend"

# The admin's login admits only staff, and most reviewers are not.
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "agentflow:inbox"

FILES_DIR = Path(os.environ.get("FILES_DIR") or BASE_DIR / "demo-files")
MEDIA_ROOT = FILES_DIR / "media"
STORAGES = {
    "default": {"BACKEND": "django.core.files.storage.FileSystemStorage"},
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
    # No URL serves this folder, so a quote is downloaded only by someone who may see it.
    "private": {
        "BACKEND": "django.core.files.storage.FileSystemStorage",
        "OPTIONS": {"location": FILES_DIR / "private"},
    },
}

Q_CLUSTER = {
    "name": "demo",
    "orm": "default",
    "workers": 2,
    "poll": 0.05,
    "queue_limit": 1,
    "timeout": 600,
    "retry": 660,
    "log_level": "WARNING",
}

AGENTFLOW = {
    "BASE_URL": os.environ.get("BASE_URL") or "http://127.0.0.1:8000",
    "STORAGE": "private",
    "KEYS": (os.environ.get("AGENTFLOW_KEYS") or "insecure-agentflow-demo-key-000000000000000=").split(),
}

CARRIER_SECRET = os.environ.get("CARRIER_SECRET") or "insecure-agentflow-demo-carrier"
SHIP_WITHIN_SECONDS = 3 * 24 * 60 * 60

REST_FRAMEWORK: dict[str, Any] = {}

if find_spec("drf_spectacular"):
    INSTALLED_APPS += ["drf_spectacular"]
    REST_FRAMEWORK["DEFAULT_SCHEMA_CLASS"] = "drf_spectacular.openapi.AutoSchema"
    SPECTACULAR_SETTINGS = {"TITLE": "agentflow demo", "SERVE_INCLUDE_SCHEMA": False}

if find_spec("pydantic_ai"):
    INSTALLED_APPS += ["project.support"]
