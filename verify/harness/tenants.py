"""Keys that a classes file lists. Alice and Bob have nothing in common, and Carol and Dave share KV."""

import hashlib

from harness.processes import scratch


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


ALICE, BOB, CAROL, DAVE = (bearer(f"sk-{name}") for name in ("alice", "bob", "carol", "dave"))


def tenants_file():
    (path := scratch() / "classes.toml").write_text(f"""
        [[class]]
        name = "strangers"
        keys = ["{digest("sk-alice")}", "{digest("sk-bob")}"]

        [[class]]
        name = "team"
        keys = ["{digest("sk-carol")}", "{digest("sk-dave")}"]
        kv_group = "team"
    """)
    return path
