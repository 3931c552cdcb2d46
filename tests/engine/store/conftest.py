import math
import os

import pytest

from aginfer_sglang.store import store as store_module
from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.store import PageStore
from store_world import FILE_BYTES, KIND, Gate, Rank


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.setattr(store_module, "_UPKEEP_S", 0.02)
    stores = []

    def start(cap_pages=10, kind=KIND, ranks=1, index=0, min_free_bytes=0, is_awaited=True, wear=math.inf, **options):
        share = Share(cap_pages * FILE_BYTES, ranks, index, min_free_bytes, wear)
        stores.append(PageStore(folder, kind, share, **options))
        rank = Rank(stores[-1], kind)
        if is_awaited:
            rank.await_count()
        return rank

    yield start
    for store in stores:
        store.close()


@pytest.fixture
def hold(start, monkeypatch):
    gates = []

    def hold(name):
        gates.append(Gate(getattr(os, name)))
        monkeypatch.setattr(os, name, gates[-1])
        return gates[-1]

    yield hold
    for gate in gates:
        gate.opened.set()
