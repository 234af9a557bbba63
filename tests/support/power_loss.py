"""What a power loss would leave, judged from the calls that tests/support/faults.cpp logs."""

import os


class Disk:
    """Replays a save's file calls as a disk that keeps only what was synced."""

    def __init__(self):
        self.unsynced_data = set()
        self.unsynced_names = set()

    def apply(self, function, path, target=None):
        if function in ("write", "pwrite", "fallocate", "ftruncate"):
            self.unsynced_data.add(path)
            self.unsynced_names.add(path)
        elif function == "fsync":
            self.unsynced_data.discard(path)
            self.unsynced_names = {n for n in self.unsynced_names if os.path.dirname(n) != path}
        elif function in ("rename", "exchange"):
            for lost in (self.unsynced_data, self.unsynced_names):
                for name in [n for n in lost if n == path or n.startswith(path + "/")]:
                    lost.remove(name)
                    lost.add(target + name[len(path) :])
            self.unsynced_names.add(target)

    def would_lose(self, snapshot):
        """An unsynced rename may reach the disk or not, so all that it shows must be there."""
        lost = self.unsynced_data | (self.unsynced_names - {f"{snapshot}/manifest.json"})
        return [name for name in lost if os.path.dirname(name) == str(snapshot)]


def assert_whole_or_absent(calls, snapshot):
    """At every call; and after the last, the snapshot is durable."""
    disk = Disk()
    published = False
    for call in calls:
        disk.apply(*call)
        published |= call[2:] in ([str(snapshot)], [f"{snapshot}/manifest.json"])
        assert not published or disk.would_lose(snapshot) == [], call
    assert published
    unsynced = disk.unsynced_data | disk.unsynced_names
    assert [name for name in unsynced if ".ckpt-partial" not in name] == [], "ended too early"
