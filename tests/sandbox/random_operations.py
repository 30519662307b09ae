"""`random_operations.py [native]`: seeded file operations in each folder `0`, `1`... It prints all that it sees."""

import ctypes
import errno
import os
import random
import shutil
import sys
from pathlib import Path

NAMES = ["a", "b", "c"]


def fill(folder, rng, depth=0):
    folder.mkdir()
    for name in NAMES:
        kind = rng.choice(["file", "file", "folder", "folder", "link", None])
        if kind == "folder" and depth < 2:
            fill(folder / name, rng, depth + 1)
        elif kind == "link":
            (folder / name).symlink_to(some_path(rng))
        elif kind:
            (folder / name).write_text(f"original {name} {depth}")


def some_path(rng):
    return "/".join(rng.choices(NAMES, k=rng.choice([1, 1, 1, 2, 2, 3])))


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def in_folder(path, name):
    back = os.getcwd()
    os.chdir(path)
    try:
        write(name, "a", "inside")
        return os.path.relpath(os.getcwd(), back)
    finally:
        os.chdir(back)


def in_c(name, *args):
    libc = ctypes.CDLL(None, use_errno=True)
    if (result := getattr(libc, name)(*(os.fsencode(a) if isinstance(a, str) else a for a in args))) < 0:
        raise OSError(ctypes.get_errno(), name)
    if name == "open":
        os.write(result, b"from C")
        os.close(result)


OPERATIONS = {
    **{mode: lambda path, other, mode=mode: write(path, mode, other) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: Path(path).read_text(),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "remove": lambda path, _: os.remove(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": os.rename,
    "replace": os.replace,
    "symlink": os.symlink,
    "copy": shutil.copyfile,
    "truncate": lambda path, other: os.truncate(path, len(other)),
    "touch": lambda path, _: Path(path).touch(),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "listdir": lambda path, _: sorted(os.listdir(path)),
    "realpath": lambda path, _: os.path.relpath(os.path.realpath(path)),
    "chdir": lambda path, other: in_folder(path, other[0]),
}
NATIVE = {
    "C open": lambda path, _: in_c("open", path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
    "C mkdir": lambda path, _: in_c("mkdir", path, 0o755),
    "C unlink": lambda path, _: in_c("unlink", path),
    "C rmdir": lambda path, _: in_c("rmdir", path),
    "C rename": lambda path, other: in_c("rename", path, other),
    "C symlink": lambda path, other: in_c("symlink", path, other),
    "C truncate": lambda path, other: in_c("truncate", path, ctypes.c_long(len(other))),
}


def tree(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, "->", os.readlink(entry)
        elif entry.is_dir():
            yield from [(entry.path, "folder"), *tree(entry.path)]
        else:
            yield entry.path, Path(entry).read_text(), entry.stat().st_size, oct(entry.stat().st_mode)


def main():
    operations = OPERATIONS | (NATIVE if sys.argv[1:] else {})
    home = os.getcwd()
    for seed in sorted(filter(str.isdigit, os.listdir())):
        rng = random.Random(seed)
        os.chdir(os.path.join(home, seed))
        for _ in range(60):
            name, paths = rng.choice(sorted(operations)), (some_path(rng), some_path(rng))
            try:
                result = operations[name](*paths)
            except OSError as error:
                # Where a rename is wrong in two ways, systems differ in which they report.
                result = "fails" if name.endswith(("rename", "replace")) else errno.errorcode.get(error.errno)
            print("seen", seed, name, *paths, result)
        print("seen", seed, *tree("."))


if __name__ == "__main__":
    main()
