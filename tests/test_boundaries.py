import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_daemon_imports_neither_torch_nor_sglang():
    script = """
import importlib, pkgutil, sys
import aginfer
names = [module.name for module in pkgutil.walk_packages(aginfer.__path__, "aginfer.")]
for name in names:
    if not name.endswith("__main__"):
        importlib.import_module(name)
print(len(names), *sorted({"torch", "sglang", "aginfer_sglang"} & sys.modules.keys()))
"""
    count, *heavy = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(count) > 40 and heavy == []


def test_the_engine_imports_only_the_protocol_and_its_own_rules_from_the_daemon():
    imported = set()
    for path in (ROOT / "engine").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.add(f"aginfer.{node.names[0].name}" if node.module == "aginfer" else node.module)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    assert {name for name in imported if name.split(".")[0] == "aginfer"} == {
        "aginfer.control_token",
        "aginfer.errors",
        "aginfer.levels",
        "aginfer.origins",
        "aginfer.protocol",
        "aginfer.rules",
    }


def test_the_plugin_does_nothing_unless_switched_on():
    script = "import sys, aginfer_sglang as a; a.install(); print(a.adapter.cpu.activate(), 'sglang' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], env={}, text=True).split() == ["None", "False"]
