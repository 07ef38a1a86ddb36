import os

from vitspec.errors import RAISE_BUGS

os.environ[RAISE_BUGS] = "1"
