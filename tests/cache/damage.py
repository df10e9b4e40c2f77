"""What can happen to a file in the cache."""

import os
import shutil


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 0x40
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_folder_by_file(path):
    shutil.rmtree(path.parent)
    path.parent.touch()
