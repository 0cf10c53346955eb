import os
from functools import partial

from dragon_exp.data.reading.sources import disk_cached


def test_an_answer_is_remembered_until_its_file_changes(tmp_path):
    file = tmp_path / "weights"
    file.write_text("old")
    ask = partial(disk_cached, "text", [file], tmp_path / "cache")
    assert ask(file.read_text) == ask(lambda: "asked again") == "old"
    assert disk_cached("size", [file], tmp_path / "cache", lambda: 3) == 3
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # as `cp -p` of another file would
        file.write_text("new")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(file.read_text) == "new"
    assert disk_cached("text", [file], file / "no cache", file.read_text) == "new"
