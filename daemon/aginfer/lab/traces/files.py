"""Finds trace files and yields the JSON values in them."""

import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from aginfer.lab.traces.model import TraceError
from aginfer.lab.traces.places import Place
from aginfer.lab.traces.recorded import is_cut
from aginfer.recording import LINE_START

SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_CONTENT = re.compile(r"\S")
_REST_OF_LINE = re.compile(r".*")
_TEXT_OR_BAD_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*"|(NaN|-?Infinity|\d{100,})')


def trace_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.glob("[!.]*") if file.name.lower().endswith(SUFFIXES))
    if not files:
        raise TraceError(f"{path}: the folder has no file that ends in {', '.join(SUFFIXES)}")
    return files


def json_values(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[Place, object]]:
    """Each value with its place, whether the file has one a line, one in many lines, or an array of them."""
    text = _read_text(path)
    decoder = json.JSONDecoder(parse_constant=_refuse)
    line, counted, end = 1, 0, 0
    is_recording, cut_lines = LINE_START in text, []
    while content := _CONTENT.search(text, end):
        line += text.count("\n", counted, content.start())
        counted = content.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            if is_recording and (rest := _REST_OF_LINE.match(text, counted)) and is_cut(rest[0]):
                cut_lines.append(line)
                end = rest.end()
                continue
            begun = f" (in the value that starts on line {line})" if error.lineno != line else ""
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            raise TraceError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON at {found!r}: {error.msg}{begun}"
            ) from None
        except ValueError:
            # NaN, an infinity, or more digits than Python reads. The decoder does not say where.
            bad = next(found for found in _TEXT_OR_BAD_NUMBER.finditer(text, counted) if found[1])
            fault = f"{bad[1]:.20} is not a number that a trace can hold"
            raise TraceError(Place(path, text, bad.start()).explain(fault)) from None
        except RecursionError:
            raise TraceError(f"{path}, line {line}: the value is nested too deeply") from None
        if isinstance(value, list):
            yield from ((Place(path, text, counted, index), item) for index, item in enumerate(value))
        else:
            yield Place(path, text, counted), value
    if cut_lines:
        others = f" and {len(cut_lines) - 1} more" if cut_lines[1:] else ""
        warn(f"{path}, line {cut_lines[0]}{others}: left out, since the turn was not written whole")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TraceError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TraceError(f"{path}: damaged gzip data: {error}") from None
    except OSError as error:
        raise TraceError(f"{path}: {error.strerror}") from None
