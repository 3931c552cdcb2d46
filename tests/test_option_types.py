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
