"""Claude Code, Codex and OpenCode, set up as docs/clients.md says, each in a scratch home."""

import json
import os
import re
from pathlib import Path

from harness.processes import Process, scratch
from harness.scripted import Say

INSTALLED = Path(__file__).parents[1] / "t32_real_clients/node_modules"
WINDOW_TOKENS = 131072


class RealClient:
    binary: str
    user_agent: str
    shell: tuple[str, str]
    """The tool that runs a command, and its argument."""
    asks_for_a_summary: str

    def __str__(self):
        return type(self).__name__

    def sent(self, request):
        return request.headers.get("user-agent", "").startswith(self.user_agent)

    def run_command(self, command, **options):
        return Say(tool=self.shell[0], arguments={self.shell[1]: command}, **options)

    def start(self, url, task):
        home = scratch()
        (home / "project").mkdir()
        command, variables = self.set_up(home, url)
        # Nothing of the caller's reaches it, such as a key or a proxy.
        variables |= {"HOME": home, "TMPDIR": scratch(), "PATH": os.defpath, "SHELL": "/bin/bash", "DO_NOT_TRACK": 1}
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return Process(["env", "-i", *assignments, self.program(), *command, task], cwd=home / "project")

    def program(self):
        """npm may install several builds, of which the plainest is for this host."""
        return min(INSTALLED.glob(self.binary), key=lambda path: len(str(path)), default=None)


class ClaudeCode(RealClient):
    binary = "@anthropic-ai/claude-code-linux-*/claude"
    user_agent = "claude-cli/"
    shell = "Bash", "command"
    asks_for_a_summary = "Respond with TEXT ONLY"

    def delegate(self, task):
        return [Say(tool="Agent", arguments={"description": "Look", "prompt": task, "run_in_background": False})]

    def set_up(self, home, url):
        return ["--allowedTools=Bash(echo:*),Agent", "--permission-mode=default", "--print"], {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": "default",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": "default",
            "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": WINDOW_TOKENS,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        }


class Codex(RealClient):
    binary = "@openai/codex-linux-*/vendor/*/bin/codex"
    user_agent = "codex_exec/"
    shell = "exec_command", "cmd"
    asks_for_a_summary = "CONTEXT CHECKPOINT COMPACTION"

    def delegate(self, task):
        def wait(text):
            agents = re.findall(r'"agent_id\\":\\"([\w-]+)', text)
            return Say(tool="wait_agent", namespace="multi_agent_v1", arguments={"targets": agents})

        return [Say(tool="spawn_agent", namespace="multi_agent_v1", arguments={"message": task}), wait]

    def set_up(self, home, url):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(f"""
            model = "default"
            model_provider = "aginfer"
            model_context_window = {WINDOW_TOKENS}
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{apps = false, plugins = false, daemon_auto_start = false, daemon_updates = false}}

            [model_providers.aginfer]
            name = "aginfer"
            base_url = "{url}/v1"
            wire_api = "responses"
        """)
        return ["exec", "--skip-git-repo-check"], {}


class OpenCode1(RealClient):
    binary = "opencode-linux-*/bin/opencode"
    user_agent = "opencode/1."
    model = {"limit": {"context": WINDOW_TOKENS, "output": 8192}}
    flags = ("--pure",)
    shell = "bash", "command"
    asks_for_a_summary = "Here is the conversation so far"

    def delegate(self, task):
        return [Say(tool="task", arguments={"description": "Look", "prompt": task, "subagent_type": "general"})]

    def provider(self, url):
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}}
        return {"provider": {"aginfer": provider | {"models": {"default": self.model}}}}

    def set_up(self, home, url):
        (home / "project/opencode.json").write_text(json.dumps({"model": "aginfer/default"} | self.provider(url)))
        disabled = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "FREE_MODELS"
        variables = {f"OPENCODE_DISABLE_{name}": 1 for name in disabled} | {"npm_config_offline": "true"}
        return ["run", *self.flags], variables


class OpenCode2(OpenCode1):
    binary = "@opencode/cli-linux-*/bin/opencode"
    user_agent = "opencode/latest/2."
    flags = ("--standalone",)
    shell = "shell", "command"
    asks_for_a_summary = "You MUST summarize the conversation above"

    def delegate(self, task):
        return [Say(tool="subagent", arguments={"description": "Look", "prompt": task, "agent": "general"})]

    def provider(self, url):
        provider = {"package": "@opencode/ai/providers/openai-compatible", "settings": {"baseURL": f"{url}/v1"}}
        return {"providers": {"aginfer": provider | {"models": {"default": self.model}}}}


CLIENTS = ClaudeCode(), Codex(), OpenCode1(), OpenCode2()
