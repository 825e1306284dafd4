"""Reads what the page is sent, as its scripts do."""

import base64
import json
import zlib
from types import SimpleNamespace

import numpy as np


def _column(packed, count):
    data = np.frombuffer(zlib.decompress(base64.b64decode(packed["data"])), np.uint8)
    planes = data.reshape(-1, count).astype(np.int64) if count else []
    folded = sum((plane << 8 * at for at, plane in enumerate(planes)), np.zeros(count, np.int64))
    whole = packed["first"] + np.cumsum((folded >> 1) ^ -(folded & 1))
    if not packed["scale"]:
        return (whole << 8).astype(np.uint32).view(np.float32).tolist()
    return (whole if packed["scale"] == 1 else whole / packed["scale"]).tolist()


class Shown:
    def __init__(self, view):
        self.tables, self.incidents = {}, []
        self.take(view)

    def take(self, view):
        """A view of what has changed."""
        self.view, lists = view, json.loads(zlib.decompress(base64.b64decode(view["lists"])))
        self.incidents[lists["first_incident"] :] = lists.pop("incidents")
        vars(self).update(lists)
        for name, table in view["tables"].items():
            for key, packed in table["columns"].items():
                column = self.tables.setdefault(name, {}).setdefault(key, [])
                column[table["from"] :] = _column(packed, table["count"])

    def rows(self, name):
        return list(zip(*self.tables[name].values(), strict=True))

    def level(self, name, at):
        """None where the plot has no value."""
        value = [None, *(value for time, value in self.rows(name) if time <= at)][-1]
        return value if value == value else None

    def undone(self):
        return {row for first, stop in self.rows("undone") for row in range(first, stop)}

    def grid(self, launch=-1, changes=None):
        own, following = self.launches[launch], self.launches[launch:][1:2]
        stop = following[0]["first"] if following else None
        states, places = ["joining"] * own["size"], list(range(own["size"]))
        degrees = [0] * (own["replicas"] * own["stages"])
        for _, kind, key, count, value in self.rows("changes")[:changes][own["first"] : stop]:
            for more in range(count):
                new = self.view["states"][value] if kind == 0 else value + more * (kind == 1)
                (states, places, degrees)[kind][key + more] = new
        return SimpleNamespace(states=states, places=places, degrees=degrees)
