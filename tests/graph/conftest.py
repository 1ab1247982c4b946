import sys

collect_ignore = ["test_deferred_annotations.py"] if sys.version_info < (3, 14) else []
