import math

import click
import pytest
from click.testing import CliRunner

from aginfer.cli import main


@pytest.mark.parametrize("command", [("bench", "--url"), ("daemon", "--engine-url")])
@pytest.mark.parametrize(
    "url", ["localhost:1", "ftp://u:hush@localhost", "http://", "http://localhost:0", "http://[::1"]
)
def test_a_bad_url_is_refused_and_not_repeated(command, url):
    result = CliRunner().invoke(main, [*command, url])
    assert result.exit_code and "is not a URL" in result.output and "hush" not in result.output


@pytest.mark.parametrize("command", [("bench", "--api-key"), ("daemon", "--token")])
@pytest.mark.parametrize("key", ["hush\n", "hushé"])
def test_a_bad_secret_is_refused_and_not_repeated(command, key):
    result = CliRunner().invoke(main, [*command, key])
    assert result.exit_code and "printable ASCII" in result.output and "hush" not in result.output


def test_a_url_that_is_published_holds_no_secret():
    result = CliRunner().invoke(main, ["bench", "--url", "http://user:hush@127.0.0.1:1"])
    assert result.exit_code and "no user, password or query" in result.output and "hush" not in result.output


def engine_options(*flags):
    return (
        main.get_command(None, "engine")
        .make_context("engine", ["--aginfer-notify-url", "http://127.0.0.1:1", *flags])
        .params
    )


@pytest.mark.parametrize(
    ("variable", "folders"),
    [("/a", ["/a"]), ("/a b/c", ["/a b/c"]), ("/a:/b:", ["/a", "/b"]), ("/nvme:0/kv", ["/nvme:0/kv"]), ("", [])],
)
def test_the_disks_variable_names_one_folder_or_several(monkeypatch, variable, folders):
    monkeypatch.setenv("AGINFER_DISK_DIR", variable)
    assert list(map(str, engine_options()["disk_dir"])) == folders
    assert list(map(str, engine_options("--disk-dir", "/x:/y", "--disk-dir", "z")["disk_dir"])) == ["/x:/y", "z"]


def test_a_limit_is_a_number_or_unlimited():
    flag = "--disk-write-gb-per-day"
    assert [engine_options(flag, text)["disk_write_gb_per_day"] for text in ("2", "unlimited")] == [2, math.inf]
    for text in ("inf", "nan", "-1", "none"):
        with pytest.raises(click.BadParameter):
            engine_options(flag, text)
