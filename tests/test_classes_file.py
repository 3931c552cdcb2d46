import hashlib
from pathlib import Path

import pytest

from aginfer.classes_file import Classes, read_classes
from aginfer.errors import DeploymentError
from aginfer.scheduler.programs import TrafficClass

SAMPLE = Path(__file__).with_name("samples") / "classes-v1.toml"
TEXT = SAMPLE.read_text()
ALICE, BOB, NIGHTLY = (hashlib.sha256(key).hexdigest() for key in (b"sk-alice", b"sk-bob", b"sk-nightly"))
INTERACTIVE, BATCH = TrafficClass("interactive", 2.5, 10), TrafficClass("batch", 600, 0.5, 32, 2)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "classes.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_classes(path)

    return read


def test_version_1_opens_whole():
    assert read_classes(SAMPLE) == Classes(
        {"interactive": INTERACTIVE, "default": TrafficClass(max_running=64), "batch": BATCH},
        {ALICE: INTERACTIVE, BOB: INTERACTIVE, NIGHTLY: BATCH},
        {"priority": INTERACTIVE, "flex": BATCH, "scale": BATCH},
        "x-tenant",
    )


def test_classes_may_name_a_kv_group(read):
    text = TEXT.replace("weight = ", 'kv_group = "team"\nweight = ')
    assert read(text).kv_groups == {"interactive": "team", "batch": "team"}


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n"), TEXT.replace("version = 1", ""), TEXT.replace(BOB, BOB.upper())],
    ids=["BOM", "CRLF", "no version", "upper case"],
)
def test_other_ways_to_save_it_read_the_same(read, text):
    assert read(text) == read_classes(SAMPLE)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("version = 1", "version = 2", 2, "only `version = 1`"),
        ("version = 1", "version = true", 2, "`version`"),
        ("version = 1", "versions = 1", 2, "'versions' is not a field"),
        ('"X-Tenant"', '"X Tenant"', 3, "`key_header`"),
        ('name = "interactive"', 'name = "a\\nb"', 6, "`name`"),
        (BOB, "sk-bob", 9, "64 hex digits"),
        (BOB, ALICE, 9, "key already belongs to the class `interactive`"),
        (f'"{BOB}"', "7", 9, "`keys`: Expected `str`"),
        ('["priority"]', '"priority"', 11, "`service_tiers`: Expected `array`"),
        *(("2.5", value, 12, "`target_wait_s`") for value in ("nan", "inf", "-1", '"2.5"', "true", "12:00:00")),
        ("2.5", "2,5", 12, "not valid TOML"),
        *(("weight = 10", f"weight = {value}", 13, "`weight`") for value in ("0", "nan", "9" * 400, '"""\n"""')),
        ("weight = 10", 'kv_group = ""', 13, "`kv_group` takes"),
        ("weight = 10", "wieght = 10", 13, "'wieght' is not a field here. The fields are: name, "),
        ("weight = 10", "weight = 10\nweight = 1", 14, "not valid TOML"),
        ('name = "default"', "", 15, "missing required field `name`"),
        ('[[class]]\nname = "default"', '[classes.other]\nname = "default"', 15, "'classes' is not a field"),
        ('name = "batch"', 'name = "default"', 20, "name already belongs"),
        (NIGHTLY, BOB.upper(), 21, "key already belongs"),
        ('"scale"', '"priority"', 22, "service tier already belongs"),
        *(("max_held = 2", f"max_held = {value}", 26, "`max_held`") for value in ("0", "1.5")),
        ("max_held = 2", "max_held = [", 26, "not valid TOML"),
        ("max_held = 2", "max_held = " + "[" * 5000, 26, "not valid TOML"),
        (TEXT, "", 1, "no [[class]]"),
        (TEXT, '\n[class]\nname = "one"', 2, "`class`: Expected `array`"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_with_its_line(read, old, new, line, cause, line_end):
    with pytest.raises(DeploymentError) as caught:
        read(TEXT.replace(old, new).replace("\n", line_end))
    message = caught.value.message
    assert f"classes.toml, line {line}: " in message and cause in message and "sk-bob" not in message


def test_a_file_that_cannot_be_read_says_why(read, tmp_path):
    for content, cause in (
        (TEXT.encode("utf-16"), "line 1: it is not UTF-8"),
        (b"\n\n# Jos\xe9", "line 3: it is not UTF-8"),
        (TEXT + "#" * (1 << 20), "over the limit"),
    ):
        with pytest.raises(DeploymentError, match=cause):
            read(content)
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(DeploymentError, match="cannot read"):
            read_classes(path)
