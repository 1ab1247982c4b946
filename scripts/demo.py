"""Sets up .venv and runs `manage.py demo`, passing on any arguments."""

import os
import sys

from environment import PYTHON, prepare

if __name__ == "__main__":
    prepare("postgres,llm,openapi,secrets")
    os.execv(PYTHON, [str(PYTHON), "manage.py", "demo", *sys.argv[1:]])
