"""An object that makes a folder if its pickle is ever run."""

import os


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
