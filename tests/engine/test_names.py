"""The list of SGLang's names, against the adapter's source and against SGLang."""

import argparse
import ast
import asyncio
import contextlib
import contextvars
import hashlib
import importlib
import inspect
import logging
import queue
import re
import shutil
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest

from aginfer_sglang.adapter import names
from aginfer_sglang.adapter.names import capacity, codecs, general, scheduling

ROOT = Path(__file__).parents[2]
ADAPTER = sorted(file for file in (ROOT / "engine/aginfer_sglang/adapter").rglob("*.py") if file.parent.name != "names")
SHARED = [ROOT / f"daemon/aginfer/{name}.py" for name in ("protocol", "rules", "levels")]
EVERYWHERE = general.NAMES, scheduling.NAMES, capacity.BUILDER, capacity.ONE_COPY, codecs.NAMES
LISTS = *EVERYWHERE, general.IN_THE_SERVER, general.ON_A_CPU
LISTED = {
    name for each in LISTS for place, members in each.items() for name in re.findall(r"\w+", f"{place} {members}")
}
# Of argparse, Starlette, click, transformers and a model's configuration, where no class shows them.
OTHER_LIBRARIES = {
    "beam_trie_output_head",
    "_defaults",
    "app",
    "router",
    "middleware_stack",
    "routes",
    "headers",
    "message",
    "to_dict",
    "manager",
}


def nodes_of(files):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text()))]


def is_override(node):
    return any(getattr(decorator, "id", "") == "override" for decorator in getattr(node, "decorator_list", ()))


def our_names():
    ours = set()
    for node in nodes_of([*(ROOT / "engine").rglob("*.py"), *SHARED]):
        match node:
            case ast.Module(body) | ast.ClassDef(body=body):
                for each in body:
                    if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                        ours |= set() if is_override(each) else {each.name}
                    elif isinstance(each, ast.Assign | ast.AnnAssign):
                        stored = (name for name in ast.walk(each) if isinstance(name, ast.Name))
                        ours |= {name.id for name in stored if isinstance(name.ctx, ast.Store)}
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                ours.add(name)
    return ours


def library_names():
    torch = pytest.importorskip("torch")
    kinds = [int, str, list, dict, set, type, Counter, Path, re.Pattern, logging.Logger, contextlib.ExitStack]
    kinds += [argparse.ArgumentParser, asyncio.Future, asyncio.AbstractEventLoop, inspect.Signature, hashlib.sha256()]
    kinds += [inspect.BoundArguments, shutil.disk_usage("."), metadata.Distribution, queue.Queue]
    kinds += [contextvars.ContextVar, type(torch.empty(0).numpy())]
    kinds += [torch.Event, torch.Tensor, torch.dtype, torch.device, torch.distributed.FileStore]
    return {name for kind in kinds for name in dir(kind)} | OTHER_LIBRARIES


def touched_in(file):
    """Whatever may be a name of SGLang's, and whether it surely is."""
    nodes = nodes_of([file])
    statements = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    imports = [(getattr(node, "module", ""), each) for node in statements for each in node.names]
    theirs = {each.asname or each.name for module, each in imports if module.split(".")[0] == "sglang"}
    others = {each.asname or each.name for _, each in imports} - theirs
    yield from ((each.name, True) for module, each in imports if module.split(".")[0] == "sglang")
    for node in nodes:
        match node:
            case ast.FunctionDef(name) if is_override(node):
                yield name, True
            case ast.Call(function, [owner, ast.Constant(str(name)), *_]):
                takes_a_name = ast.unparse(function).split(".")[-1] in (
                    "around",
                    "around_while",
                    "replace",
                    "getattr",
                    "_set",
                )
                if takes_a_name and name.isidentifier() and ast.unparse(owner).split(".")[0] not in others:
                    yield name, ast.unparse(owner) in theirs
            case ast.Attribute(owner, name) if not re.fullmatch(rf"({'|'.join(others)})(\.\w+)*", ast.unparse(owner)):
                yield name, ast.unparse(owner) in theirs


def test_every_name_that_the_adapter_touches_is_listed():
    not_theirs = our_names() | library_names()
    unlisted = {
        f"{file.name}: {name}"
        for file in ADAPTER
        for name, is_theirs in touched_in(file)
        if name not in LISTED and (is_theirs or name not in not_theirs) and not re.match("__|_?aginfer_", name)
    }
    assert not unlisted


def test_nothing_is_listed_that_the_adapter_does_not_name():
    words = set(re.findall(r"\w+", " ".join(file.read_text() for file in [*ADAPTER, *SHARED]))) | set("kv")
    assert {name for each in LISTS for members in each.values() for name in members.split()} <= words


def test_every_method_that_shadows_one_of_sglangs_is_listed():
    pytest.importorskip("sglang")
    importlib.import_module("aginfer_sglang.adapter.build")
    modules = [module for name, module in sys.modules.items() if name.startswith("aginfer_sglang.adapter.")]
    classes = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    shadowing = {
        name
        for ours in classes
        if ours.__module__.startswith("aginfer_sglang.")
        for base in ours.__mro__
        if base.__module__.startswith("sglang.")
        for name in vars(ours).keys() & vars(base).keys()
    }
    of_python = {"_abc_impl", "_is_protocol"}
    assert (
        "_split_node" in shadowing and {name for name in shadowing if not name.startswith("__")} <= LISTED | of_python
    )


def test_sglang_has_them_all_and_the_loss_of_a_method_is_seen(monkeypatch):
    pytest.importorskip("sglang")
    names.check(*EVERYWHERE)
    lost = 0
    for place, members in (item for each in EVERYWHERE for item in each.items()):
        module, _, class_name = place.partition(":")
        owner = getattr(importlib.import_module(f"sglang.{module}"), class_name, None)
        for name in members.split():
            if inspect.isfunction(getattr(owner, name, None)) and name.startswith("_"):
                with monkeypatch.context() as patch:
                    for base in (base for base in owner.__mro__ if name in vars(base)):
                        patch.delattr(base, name)
                    assert list(names.missing({place: name})) == [f"{class_name}.{name}"]
                lost += 1
    assert lost > 30


def test_a_functions_names_are_its_parameters(monkeypatch):
    class Engine:
        def submit(self, transfers, *, stream):
            pass

    monkeypatch.setattr(importlib, "import_module", lambda _: argparse.Namespace(Engine=Engine))
    lost = names.missing({"any:Engine.submit": "transfers stream key", "any:Engine.gone": "transfers"})
    assert list(lost) == ["Engine.submit.key", "any:Engine.gone"]


def test_an_attribute_counts_only_if_it_is_set(monkeypatch):
    class Cache:
        declared: int

        def reset(self):
            self.kept = self.only_read

    monkeypatch.setattr(importlib, "import_module", lambda _: argparse.Namespace(Cache=Cache))
    assert list(names.missing({"any:Cache": "declared reset kept only_read"})) == ["Cache.only_read"]
